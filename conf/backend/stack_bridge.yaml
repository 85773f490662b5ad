description: Megatron Bridge's pretraining recipe for a Qwen2; zero1 is its distributed optimizer
script: torchrun --nproc-per-node {ranks} train.py pretrain --tp {tp} --pp {pp} --sp {sp} --zero {zero}
folder: stacks/bridge
fit: {length: 96} # the recipe's batch and dtype then follow the cell
python_if_present: ../../.engines/stacks/bridge/bin/python
packages: [megatron-bridge]
preload: [runners.backends.script.megatron.hooks]
