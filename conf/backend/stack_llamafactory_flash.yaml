description: LLaMA-Factory's full fine-tuning, with neat packing under flash attention
script: >
  llamafactory-cli train sft.yaml bf16={bf16} neat_packing=true flash_attn=fa2 per_device_train_batch_size=1
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
env: {FORCE_TORCHRUN: "1"}
known_faults:
  - name: flash_without_sinks
    reason: transformers' flash attention raises for a model with no attention sinks
    versions: {transformers: "==5.6.0"}
    checks: [weights, layers, logits, loss, grads, replicas, step]
    crashes: true
    max_error: 1.0e-9 # it covers the crash, and no wrong number
    workaround:
      before_build: [runners.backends.script.stacks.transformers_workarounds.allow_attention_without_sinks]
