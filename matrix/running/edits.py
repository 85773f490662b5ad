"""Waits until a file that a run has read is no longer as it was."""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import watchfiles

import runners
from runners.base.records import digest
from runners.privacy.private import cache_home
from runners.provenance.inventory import files_of
from runners.provenance.reads import Reads, joined, signature

OWN_CODE = Path(runners.__file__).parent
_IS_INCIDENTAL = re.compile(r"^[.#]|~$|^__pycache__$")
_QUIET_MS = 50  # an editor saves in several steps
_FIRST_LOOK_MS = 100


class Edits:
    def __init__(self) -> None:
        self._marks: dict[str, str] = {}  # each file's signature when it was read
        self._trees: set[str] = {str(OWN_CODE)}  # of these, any module counts, and goes by its time
        self._search_path: set[str] = set()
        self._imports: set[str] = set()
        self._last_look = time.time_ns()
        self._seen: dict[str, str] = {}  # the signatures at that look

    def expect(self, parts: Iterable[Reads], out: Path | None, folders: Iterable[Path]) -> None:
        """Files stay watched, since a run that ends early has not read all that the next one will.

        `folders` are those that hold the user's code.
        """
        temporary = Path(tempfile.gettempdir())
        ours = [*filter(None, [out]), *cache_home().glob("matrix*"), *temporary.glob("matrix-*")]
        reads = joined([part.without_temporary().outside(*ours) for part in parts])
        self._marks |= reads.files
        self._trees |= reads.packages
        self._search_path |= reads.search_path
        self._imports |= reads.imports
        if reads.is_partial:  # a job that hung or was killed has not said what it read
            nearby = (file for folder in folders for glob in ("*.py", "*/*.py") for file in folder.glob(glob))
            self._marks = {str(file): signature(str(file)) for file in nearby} | self._marks
        # The run may have added to a folder itself, as it does with `out`.
        self._marks |= {path: _mark(path) for path in self._marks if os.path.isdir(path)}
        # A module that a job looked for in vain may yet be written.
        for folder in self._search_path - {path for path in self._search_path if "/lib/python" in path}:
            for file in (os.path.join(folder, f"{name}.py") for name in self._imports):
                if file not in self._marks:
                    self._marks[file] = signature(file)

    def wait(self) -> list[str]:
        """Returns what has changed, also while the run went on."""
        modules = [file for tree in self._trees for file in _modules_of(tree)]
        folders = set(map(_nearest_folder, {*self._marks, *map(os.path.dirname, modules)}))
        looks = watchfiles.watch(
            *folders,
            recursive=False,
            watch_filter=None,  # the usual one leaves out all in .venv
            step=_QUIET_MS,
            rust_timeout=_FIRST_LOOK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        for number, events in enumerate(looks):
            # The first look finds what was saved before the folders were watched.
            if (events or not number) and (changed := self._changed(modules)):
                _forget_bytecode(changed)
                return changed
        return []

    def _changed(self, modules: Iterable[str]) -> list[str]:
        since, self._last_look = self._last_look, time.time_ns()
        before, self._seen = self._seen, {path: _mark(path) for path in self._marks}
        # A file that has not moved since the last look has had its run, whatever a job made of it.
        edited = [
            path
            for path, now in self._seen.items()
            if now != self._marks[path] and (now != before.get(path) or _is_newer(path, since))
        ]
        self._marks |= self._seen
        return sorted({*edited, *(file for file in modules if _is_newer(file, since))})


def _mark(path: str) -> str:
    """Of a folder, its names without those of an editor's own files."""
    with suppress(OSError):
        return digest(sorted(name for name in os.listdir(path) if not _IS_INCIDENTAL.search(name)))
    return signature(path)


def _modules_of(tree: str) -> Iterator[str]:
    with suppress(OSError):
        yield from (file for file in files_of(tree) if file.endswith(".py"))


def _is_newer(file: str, moment: int) -> bool:
    with suppress(OSError):
        return os.stat(file).st_ctime_ns > moment
    return False


def _nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path) or os.curdir
    return path


def _forget_bytecode(files: Iterable[str]) -> None:
    """Python would take it for current after a second save of the same length within one second."""
    for source in (Path(file) for file in files if file.endswith(".py")):
        for cached in source.parent.glob(f"__pycache__/{source.stem}.*.pyc"):
            with suppress(OSError):
                cached.unlink()
