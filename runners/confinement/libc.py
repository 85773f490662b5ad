"""Calls the C library, for what Python's `os` lacks."""

import ctypes
import os


def call(name: str, *arguments: int | bytes | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    # `syscall` and `prctl` read each argument as a long, and ctypes would pass an int.
    result = function(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
