"""Hooks on optimizers, clips and loss scales."""
