from absent_kernels import patch

__all__ = ["patch"]
