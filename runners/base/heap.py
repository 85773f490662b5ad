"""Has glibc keep freed memory for the next tensor. Its constants are malloc.h's."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """For a job with many short-lived logits, which would each be mapped and zeroed by the kernel anew."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_MMAP_THRESHOLD, 512 << 20)
        set_option(_TRIM_THRESHOLD, 1 << 30)
