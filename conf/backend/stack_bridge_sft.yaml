description: Megatron Bridge's fine-tuning recipe for a Qwen2, from Hugging Face's weights and with packing
extends: stack_bridge
script: torchrun --nproc-per-node {ranks} train.py finetune --tp {tp} --pp {pp} --sp {sp} --zero {zero}
folder: stacks/bridge
