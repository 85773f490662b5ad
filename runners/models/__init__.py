"""Checkpoints, miniatures and batches."""
