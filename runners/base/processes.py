"""Ends processes, and says how one ended."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def die_with(parent: int) -> None:
    """Has Linux kill this job when its parent dies, in case the driver is killed too and cannot do it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, as when the machine runs out of memory"
    return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
