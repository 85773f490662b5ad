"""What confinement did to a script, as its ranks and their workers note it, and as the user is told."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from runners.base.records import Record
from runners.confinement.places import WRITABLE
from runners.errors import first_few

_FIX = f"Point it at {{scratch}}. If tests may change it, as a cache, set {WRITABLE} to its folder"
_LOG_TAIL_BYTES = 1 << 14


class WriteRefused(PermissionError):
    """A script tried to change `filename`."""


class Event(Record):
    # refused: a change to `path` was stopped. moved: the output `path` was pointed at the scratch folder.
    # unguarded: the kernel does not stop all that Python cannot see.
    kind: Literal["refused", "moved", "unguarded"]
    path: str = ""


class Journal:
    def __init__(self, folder: Path, rank: int) -> None:
        self._file = folder / f"confinement{rank}.jsonl"
        self._added: set[Event] = set()
        self._file.write_bytes(b"")  # a dumped job may run again

    def add(self, event: Event) -> None:
        if event not in self._added:
            self._added.add(event)
            with self._file.open("a", encoding="utf-8") as file:
                file.write(event.model_dump_json() + "\n")
            if event.kind == "refused":
                os.write(2, f"matrix: refused a change to {event.path}\n".encode())


def notes(folder: Path, name: str) -> list[str]:
    """The report's notes on the backend `name`, from the journals that its ranks wrote in `folder`."""
    events = _read(folder)
    found = []
    if moved := _paths(events, "moved"):
        found.append(f"{name} got an empty folder of its own in place of {moved}.")
    if refused := _paths(events, "refused"):
        found.append(f"{name} tried to change {refused}. That was refused, and it carried on.")
    if Event(kind="unguarded") in events:
        found.append(
            f"This kernel cannot confine {name}, which takes user namespaces or the Landlock of Linux 6.2. "
            "Only its writes through Python were held to its own folders, not those of native code or of "
            "other programs."
        )
    return found


def explain(error: BaseException, message: str, folder: Path, refusal: int | None) -> str:
    """The message for a script that ended in `error`. `refusal` is the errno that the kernel refuses with."""
    for cause in _chain(error):
        if isinstance(cause, WriteRefused):
            return f"the script tried to change {cause.filename}, outside its own folders. {_FIX}"
    events = _read(folder)
    if refused := _paths(events, "refused"):
        return f"matrix refused the script a change to {refused}. {_FIX}. After that, {message}"
    if refusal and (line := _line_with(os.strerror(refusal), error)):
        return f"a script may write only in its own folders, and this one met: {line}. {_FIX}. Then {message}"
    if moved := _paths(events, "moved"):
        return f"{message} (it got an empty folder of its own in place of {moved})"
    return message


def _read(folder: Path) -> list[Event]:
    files = sorted(folder.glob("confinement*.jsonl"))
    # Another rank may be half-way through its last line.
    return [Event.model_validate_json(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]


def _paths(events: list[Event], kind: Literal["refused", "moved"]) -> str:
    paths = list(dict.fromkeys(event.path for event in events if event.kind == kind))
    return first_few(paths, 1) if len(paths) > 2 else " and ".join(paths)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__


def _line_with(answer: str, error: BaseException) -> str | None:
    """A line of the log or the error that has `answer`. Native code gives the kernel's error only as text."""
    texts = [text for cause in _chain(error) for text in (getattr(cause, "stderr", None), cause)]
    for text in (_log_tail(), *reversed(texts)):
        for line in (text.decode(errors="replace") if isinstance(text, bytes) else str(text)).splitlines():
            if answer in line:
                return line.strip()[-300:]
    return None


def _log_tail() -> bytes:
    with suppress(OSError):
        if os.path.isfile("/dev/stderr"):
            with open("/dev/stderr", "rb") as log:
                log.seek(max(0, os.fstat(2).st_size - _LOG_TAIL_BYTES))
                return log.read()
    return b""
