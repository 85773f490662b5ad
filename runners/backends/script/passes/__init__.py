"""Hooks on the model's forward and backward passes."""
