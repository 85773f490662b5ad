"""A Hugging Face config and a cell's options as Megatron's settings. It imports no torch."""
