description: Megatron-LM's trainer on a Qwen2, with packed documents; zero1 is its distributed optimizer
script: >
  bash train.sh {ranks} --bf16={bf16} --add-qkv-bias --norm-epsilon 1e-6 --rotary-base 1000000
  --reset-position-ids --reset-attention-mask
  --tensor-model-parallel-size {tp} --sequence-parallel={sp} --use-distributed-optimizer={zero}
  --pipeline-model-parallel-size {pp} --num-virtual-stages-per-pipeline-rank {vp}
folder: stacks/megatron_lm
python_if_present: ../../.engines/stacks/megatron_lm/bin/python
packages: [megatron-core>=0.17]
preload: [runners.backends.script.megatron.hooks]
