description: Axolotl, with packed rows
script: axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
folder: stacks/axolotl
python_if_present: ../../.engines/stacks/axolotl/bin/python
packages: [axolotl]
preload: [datasets]
env: {HF_HUB_OFFLINE: "1"} # bitsandbytes would look for a kernel there
known_faults:
  - name: microbatch_means
    reason: Axolotl trains on the mean of microbatch means, so a short microbatch's labels weigh too much
    versions: {axolotl: ==0.19.0}
    checks: [loss, grads, step]
    max_error: 1.0
    workaround: {before_build: [runners.backends.script.stacks.axolotl_workarounds.average_over_tokens]}
