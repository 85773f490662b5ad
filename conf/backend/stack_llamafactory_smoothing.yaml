description: LLaMA-Factory's full fine-tuning, with label smoothing
script: llamafactory-cli train sft.yaml bf16={bf16} label_smoothing_factor=0.1
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
known_faults:
  - name: trainer_smoothing_sum
    reason: With label smoothing, the Trainer adds up the microbatches' mean losses, and does not average them
    versions: {transformers: "==5.6.0"}
    checks: [loss, grads, step]
    max_error: 40 # of the loss, which is a few times too large
    workaround: {before_build: [runners.backends.script.stacks.transformers_workarounds.divide_by_labels_of_step]}
