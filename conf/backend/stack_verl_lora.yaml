description: verl's SFT trainer, with FSDP1 and LoRA
extends: stack_verl
folder: stacks/verl
script: bash sft.sh {ranks} {scratch} {model} {dtype} model.lora_rank=4
