description: An example training script on plain megatron-core; zero1 is its distributed optimizer
script: >
  scripts/train_megatron.py --model {model} --dtype {torch_dtype}
  --tp {tp} --pp {pp} --vp {vp} --ep {ep} --sp {sp} --zero {zero}
packages: [megatron-core]
preload: [runners.backends.script.megatron.hooks]
