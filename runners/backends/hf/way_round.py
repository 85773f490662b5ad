"""A public import path: backend files name this patch here."""

from runners.backends.hf.workarounds import divide_expert_gradients_once

__all__ = ["divide_expert_gradients_once"]
