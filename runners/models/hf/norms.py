"""Tells a norm from the other modules of a transformers model."""

from torch import nn


def is_norm(module: nn.Module) -> bool:
    """Goes by the class's name, since each family's norms have no common base class."""
    return "Norm" in type(module).__name__
