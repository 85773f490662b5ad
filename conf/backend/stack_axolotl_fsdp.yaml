description: Axolotl, with packed rows and FSDP2
extends: stack_axolotl
folder: stacks/axolotl
script: >
  axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
  --fsdp-version 2 --fsdp-config.auto-wrap-policy TRANSFORMER_BASED_WRAP --fsdp-config.reshard-after-forward
