"""Loads a Megatron checkpoint that someone else converted."""
