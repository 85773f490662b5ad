"""Confines this process, and all that it starts, with every barrier that the kernel has."""

import errno
import functools
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from runners.confinement import landlock, mounts
from runners.confinement.guard import Guard
from runners.confinement.journal import Event, Journal
from runners.confinement.places import Places, keep_compiled_kernels, real, usual_places

# Names a folder that a job's ranks on one node share. Whoever starts them removes it afterwards.
# It is not in the job's folder, whose path is too long for the sockets of a DataLoader's workers.
TEMPORARY = "MATRIX_TEMPORARY"


@dataclass(frozen=True)
class Confinement:
    guard: Guard
    journal: Journal
    enforced: Places  # what the kernel holds native code to
    refusal: int | None  # the errno that it then gives


_current: Confinement | None = None


def current() -> Confinement | None:
    return _current


def confine(folder: Path, own: Iterable[Path], precious: Iterable[Path]) -> None:
    """Confines this process for good. `folder` is the job's, and `own` are its other folders.

    Call it before any library starts a thread, which older kernels would leave free.
    """
    global _current
    journal = Journal(folder, int(os.environ.get("RANK", 0)))
    temporary = real(os.environ[TEMPORARY])
    temporary.mkdir(mode=0o700, exist_ok=True)
    keep_compiled_kernels()
    own_temporary = temporary / "t"
    own_temporary.mkdir(exist_ok=True)
    os.environ.update(dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(own_temporary)))
    tempfile.tempdir = None
    places = usual_places([folder, *own, own_temporary], precious)
    has_threads = psutil.Process().num_threads() > 1
    version = landlock.version()
    mounted = mounts.restrict(places, temporary, may_leave_root=version < landlock.WITH_TRUNCATE)
    places = mounted or places
    if version:
        landlock.restrict(places.writable, version)
    is_enforced = bool(mounted) or version >= landlock.WITH_TRUNCATE
    if not is_enforced or (has_threads and version < landlock.WITH_EVERY_THREAD):
        journal.add(Event(kind="unguarded"))
    enforced = mounted or Places({}).opening(places.writable if is_enforced else [Path("/")])
    sys.dont_write_bytecode = True
    os.rename = _or_copy(os.rename)
    os.replace = _or_copy(os.replace)
    refusal = errno.EROFS if mounted else errno.EACCES if version else None
    _current = Confinement(Guard(places, journal), journal, enforced, refusal)
    _current.guard.start()


def _or_copy(rename: Callable[..., None]) -> Callable[..., None]:
    """Lets a script rename files from one of its own folders to another, by copying them.

    The kernel takes that for a move between disks, since each is a mount of its own. The Landlock of Linux
    5.13 to 5.18 does so for any two folders, which would break Triton's cache.
    """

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
