description: verl's SFT trainer, with FSDP2 and sdpa in place of flash attention
extends: stack_verl
folder: stacks/verl
script: >
  bash sft.sh {ranks} {scratch} {model} {dtype} engine.strategy=fsdp2 engine.ulysses_sequence_parallel_size={cp}
  +model.override_config.attn_implementation=sdpa
known_faults:
  - name: ulysses_sdpa
    reason: verl's Ulysses works only with flash attention, and with sdpa each rank attends within its own part
    versions: {verl: ==0.9.1}
    layout: [cp]
    checks: [layers, logits, loss, grads, step]
    max_error: 10.0
    workaround: {before_build: [runners.backends.script.stacks.verl_workarounds.use_flash_attention]}
