description: LLaMA-Factory's full fine-tuning under FSDP2
script: llamafactory-cli train sft.yaml bf16={bf16} fsdp=[full_shard,auto_wrap] fsdp_config=fsdp2.json
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
env: {FORCE_TORCHRUN: "1"}
