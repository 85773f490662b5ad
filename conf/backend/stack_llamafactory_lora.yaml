description: LLaMA-Factory's LoRA
script: llamafactory-cli train sft.yaml bf16={bf16} finetuning_type=lora lora_rank=4
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
