"""Has the kernel refuse writes to this process and its children. The constants are linux/landlock.h's.

Landlock cannot protect a path inside a writable folder, nor a file's mode and times.
"""

import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from runners.confinement import libc
from runners.confinement.places import DEVICES

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _EVERY_THREAD = 1, 1, 1 << 3
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
# The versions that brought each feature.
_WITH_REFER, WITH_TRUNCATE, WITH_EVERY_THREAD = 2, 3, 8


def version() -> int:
    """The version of Landlock's ABI, or 0 if the kernel has none or a container forbids it."""
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict(writable: Iterable[Path], version: int) -> None:
    handled = _WRITE_FILE | _REMOVE_AND_MAKE
    if version >= _WITH_REFER:
        handled |= _REFER
    if version >= WITH_TRUNCATE:
        handled |= _TRUNCATE
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    try:
        for path in writable:
            is_folder = path.is_dir() and path not in DEVICES
            _allow(ruleset, path, handled if is_folder else handled & (_WRITE_FILE | _TRUNCATE))
        libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        libc.call("syscall", _RESTRICT_SELF, ruleset, _EVERY_THREAD if version >= WITH_EVERY_THREAD else 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: Path, access: int) -> None:
    # Python's own `open` would have the log count as a file that the cell's result depends on.
    descriptor = libc.call("open", bytes(path), os.O_PATH | os.O_CLOEXEC)
    try:
        libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
    finally:
        os.close(descriptor)
