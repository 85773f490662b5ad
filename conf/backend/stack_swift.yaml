description: ms-swift's full fine-tuning
script: swift sft sft.yaml --torch_dtype {torch_dtype} --tuner_type full --per_device_train_batch_size 2
folder: stacks/swift
python_if_present: ../../.engines/stacks/swift/bin/python
packages: [ms-swift]
preload: [datasets]
env: {NPROC_PER_NODE: "2"}
