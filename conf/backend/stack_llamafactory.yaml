description: LLaMA-Factory's full fine-tuning, with neat packing
script: llamafactory-cli train sft.yaml bf16={bf16} neat_packing=true
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
env: {FORCE_TORCHRUN: "1"}
