"""Lets a script rename files from one of its own folders to another.

The kernel takes that for a move between disks, since each is a mount of its own. The Landlock of Linux 5.13
to 5.18 does so for any two folders, which would break Triton's cache.
"""

import errno
import functools
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any


def copy_where_rename_fails() -> None:
    os.rename, os.replace = _or_copy(os.rename), _or_copy(os.replace)


def _or_copy(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def renaming(src: Any, dst: Any, **dir_fds: int | None) -> None:
        try:
            rename(src, dst, **dir_fds)
        except OSError as error:
            if error.errno != errno.EXDEV or any(dir_fds.values()):
                raise
            _copy_over(Path(os.fsdecode(src)), Path(os.fsdecode(dst)), rename)

    return renaming


def _copy_over(source: Path, target: Path, rename: Callable[..., None]) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}")  # readers never see half a file
    if source.is_dir() and not source.is_symlink():
        rename(shutil.copytree(source, draft, symlinks=True), target)
        shutil.rmtree(source)
    else:
        rename(shutil.copy2(source, draft, follow_symlinks=False), target)
        source.unlink()
