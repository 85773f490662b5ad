description: LLaMA-Factory's full fine-tuning under DeepSpeed
script: llamafactory-cli train sft.yaml bf16={bf16} deepspeed=zero{zero}.json
folder: stacks/llamafactory
python_if_present: ../../.engines/stacks/llamafactory/bin/python
packages: [llamafactory]
preload: [datasets]
env: {FORCE_TORCHRUN: "1"}
