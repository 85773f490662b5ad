description: verl's SFT trainer, with FSDP1 and padded rows
extends: stack_verl
folder: stacks/verl
script: >
  bash sft.sh {ranks} {scratch} {model} {dtype}
  model.use_remove_padding=false data.use_dynamic_bsz=false data.micro_batch_size_per_gpu=2
