"""Compares tensors with the truth's, in multiples of the floor."""
