description: Megatron-LM's trainer on a Llama 3, with its RoPE scaling
extends: stack_megatron_lm
script: >
  bash train.sh {ranks} --bf16={bf16} --kv-channels 16 --rotary-base 500000
  --use-rope-scaling --rope-scaling-factor 32
folder: stacks/megatron_lm
# docs/engine-faults.md describes it, with the script that confirms it.
known_faults:
  - name: rope_scaling_factor
    reason: Megatron-LM ignores --rope-scaling-factor, and always scales by 8
    versions: {megatron-core: "==0.19.2"}
    checks: [weights, layers, logits, loss, grads, step]
    max_error: .inf
    workaround: {before_build: [runners.backends.script.megatron.trainers.workarounds.pass_on_rope_scaling_factor]}
