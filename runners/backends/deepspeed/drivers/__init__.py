"""Runs a model in DeepSpeed's engine, whole or as a pipeline."""
