description: verl's SFT trainer, with FSDP2, rows without padding, and Ulysses for cp
script: >
  bash sft.sh {ranks} {scratch} {model} {dtype} engine.strategy=fsdp2 engine.ulysses_sequence_parallel_size={cp}
folder: stacks/verl
python_if_present: ../../.engines/stacks/verl/bin/python
packages: [verl]
preload: [datasets]
