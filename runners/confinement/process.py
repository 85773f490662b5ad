"""Confines this process, and all that it starts, with every barrier that the kernel has."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from runners.confinement import landlock, mounts
from runners.confinement.guard import Guard
from runners.confinement.journal import Event, Journal
from runners.confinement.places import Places, keep_compiled_kernels, real, usual_places
from runners.confinement.renames import copy_where_rename_fails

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
    places = usual_places([folder, *own, _take_temporary(temporary / "t")], precious)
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
    copy_where_rename_fails()
    refusal = errno.EROFS if mounted else errno.EACCES if version else None
    _current = Confinement(Guard(places, journal), journal, enforced, refusal)
    _current.guard.start()


def _take_temporary(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    os.environ.update(dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(folder)))
    tempfile.tempdir = None
    return folder
