description: ms-swift's full fine-tuning, with label smoothing
script: swift sft sft.yaml --torch_dtype {torch_dtype} --tuner_type full --label_smoothing_factor 0.1
folder: stacks/swift
python_if_present: ../../.engines/stacks/swift/bin/python
packages: [ms-swift]
preload: [datasets]
known_faults:
  - name: swift_smoothing_sum
    reason: With label smoothing, ms-swift adds up the microbatches' mean losses, and does not average them
    versions: {ms-swift: "==4.6.0"}
    checks: [loss, grads, step]
    max_error: 40 # of the loss, which is a few times too large
    workaround: {before_build: [runners.backends.script.stacks.transformers_workarounds.divide_by_labels_of_step]}
