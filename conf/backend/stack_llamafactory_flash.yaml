description: LLaMA-Factory's full fine-tuning, with neat packing under flash attention
script: >
  llamafactory-cli train sft.yaml bf16={bf16} neat_packing=true flash_attn=fa2 per_device_train_batch_size=1
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
env: {FORCE_TORCHRUN: "1"}
