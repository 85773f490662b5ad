description: Axolotl, with packed rows and its fused LoRA layers
extends: stack_axolotl
folder: stacks/axolotl
script: >
  axolotl train sft.yml --base-model {model} --output-dir {scratch}/out --bf16 {bf16}
  --adapter lora --lora-r 4 --lora-alpha 8 --lora-dropout 0.05 --lora-target-linear
