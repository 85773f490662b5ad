description: ms-swift's full fine-tuning, with packing
script: swift sft sft.yaml --torch_dtype {torch_dtype} --tuner_type full --packing true --attn_impl flash_attn
folder: stacks/swift
python_if_present: ../../.engines/stacks/swift/bin/python
packages: [ms-swift]
preload: [datasets]
env: {NPROC_PER_NODE: "2"}
