"""Watches a script that trains megatron-core's GPTModel, under the names of Hugging Face's model."""
