"""megatron-core's GPTModel under its own schedule."""
