"""Judges generated tokens, and hands trained weights to a sampler."""
