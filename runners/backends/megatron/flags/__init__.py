"""Reads Megatron-LM's flags. It imports no torch."""
