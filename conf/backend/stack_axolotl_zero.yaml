description: Axolotl, with packed rows and DeepSpeed's ZeRO-3 in bf16
extends: stack_axolotl
folder: stacks/axolotl
script: >
  axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
  --deepspeed zero3_bf16.json
