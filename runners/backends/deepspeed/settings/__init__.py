"""Reads DeepSpeed's options for planning. It imports no torch."""
