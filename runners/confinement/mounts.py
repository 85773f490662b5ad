"""Gives this process and its children a view of the files in which all but a few places are read-only.

A folder such as /tmp is covered by a private one that shows its entries, read-only. So a script can make new
entries there, which vanish with it, and cannot change those that were there before.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runners.confinement import libc
from runners.confinement.places import DEVICES, Places, entries, shared_folders

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19
# A remount must repeat these. The kernel keeps those for access times by itself.
_KEPT_OPTIONS = {b"nosuid": 2, b"nodev": 4, b"noexec": 8, b"nosymfollow": 256}
# The path is hidden under another, is gone, or is closed to this user.
_OUT_OF_REACH = (errno.EINVAL, errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ESTALE, errno.ENOTCONN)
_MAX_COVERED_ENTRIES = 5000  # each takes a mount; a larger folder is only made read-only


def restrict(places: Places, covers: Path, may_leave_root: bool) -> Places | None:
    """Returns the places with the covered folders, or None if the kernel gives no namespace.

    In a user namespace root can no longer read other users' private files, hence `may_leave_root`.
    """
    if sys.platform != "linux":
        return None
    choices = [_NEW_MOUNTS]
    if may_leave_root or os.geteuid() != 0:
        choices.append(_NEW_USER | _NEW_MOUNTS)
    for flags in choices:
        if _works_in_child(flags, places, covers):
            try:
                _unshare(flags)
            except OSError:  # a process with threads gets no user namespace
                return None
            return _arrange(places, covers)
    return None


def _works_in_child(flags: int, places: Places, covers: Path) -> bool:
    """Tries it in a child, as it cannot be undone, and Ubuntu grants the namespace but forbids mounts."""
    child = os.fork()
    if child == 0:
        code = 1
        try:
            _unshare(flags)
            _arrange(places, covers)
            code = 0
        finally:
            os._exit(code)
    return os.waitpid(child, 0)[1] == 0


def _unshare(flags: int) -> None:
    user, group = os.geteuid(), os.getegid()
    libc.call("unshare", flags)
    if flags & _NEW_USER:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _arrange(places: Places, covers: Path) -> Places:
    _mount(None, Path("/"), _RECURSIVE | _SLAVE)  # no later mount reaches the rest of the machine
    working_folder = os.getcwd()
    own_rules = sorted(places.rules)
    for number, folder in enumerate(shared_folders()):
        if folder != Path("/") and os.access(folder, os.R_OK) and not places.allows(folder):
            places = _cover(folder, covers / str(number), places)
    for path in own_rules:
        if path not in DEVICES:
            with suppress(FileNotFoundError):
                _mount(path, path, _BIND | _RECURSIVE)
    for point, kept in _mount_points().items():
        if not places.allows(point):
            with _unless_out_of_reach():
                _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | kept)
    os.chdir(working_folder)  # it still lay on the mount that is now hidden
    return places


def _cover(folder: Path, cover: Path, places: Places) -> Places:
    shown = entries(folder)
    if len(shown) > _MAX_COVERED_ENTRIES:
        return places
    cover.mkdir(parents=True, exist_ok=True)
    hidden = os.open(folder, os.O_PATH)
    try:
        _mount(cover, folder, _BIND)
        for path in shown:
            with _unless_out_of_reach(), suppress(FileExistsError):  # the ranks share the cover
                _show(Path(f"/proc/self/fd/{hidden}", path.name), path)
    finally:
        os.close(hidden)
    return places.opening([folder]).protecting(shown)


def _show(original: Path, path: Path) -> None:
    if original.is_symlink():
        path.symlink_to(original.readlink())
        return
    if original.is_dir():
        path.mkdir(exist_ok=True)
    else:
        path.touch()
    _mount(original, path, _BIND | _RECURSIVE)


def _mount_points() -> dict[Path, int]:
    """Every mount point, with the flags that a remount must keep. A later mount hides an earlier one."""
    kept = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped, options = line.split(b" ")[4:6]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), escaped)
        kept[Path(os.fsdecode(point))] = sum(_KEPT_OPTIONS.get(name, 0) for name in options.split(b","))
    return kept


@contextmanager
def _unless_out_of_reach() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _OUT_OF_REACH:
            raise


def _mount(source: Path | None, target: Path, flags: int) -> None:
    libc.call("mount", bytes(source) if source else None, bytes(target), None, flags, None)
