description: hf trains a LoRA, and vLLM gets it merged into the model
extends: lora_to_vllm
sends: merged
