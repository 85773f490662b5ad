description: ms-swift's full fine-tuning, with sequence parallelism
script: swift sft sft.yaml --torch_dtype {torch_dtype} --tuner_type full --sequence_parallel_size {cp}
folder: stacks/swift
python_if_present: ../../.engines/stacks/swift/bin/python
packages: [ms-swift]
preload: [datasets]
env: {NPROC_PER_NODE: "2"}
