description: ms-swift's LoRA
script: swift sft sft.yaml --torch_dtype {torch_dtype} --tuner_type lora --lora_rank 4
folder: stacks/swift
python_if_present: ../../.engines/stacks/swift/bin/python
packages: [ms-swift]
preload: [datasets]
