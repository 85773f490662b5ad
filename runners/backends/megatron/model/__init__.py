"""Builds Megatron's model for a cell, and maps its parameters to Hugging Face's."""
