"""How a transformers model is built and called."""
