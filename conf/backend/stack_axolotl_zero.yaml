description: Axolotl, with packed rows and DeepSpeed's ZeRO-3
extends: stack_axolotl
folder: stacks/axolotl
script: >
  axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
  --deepspeed zero3.json
