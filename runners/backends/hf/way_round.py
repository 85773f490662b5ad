"""Re-exports a patch from `workarounds`, because backend files may refer to it by this module's path."""

from runners.backends.hf.workarounds import divide_expert_gradients_once

__all__ = ["divide_expert_gradients_once"]
