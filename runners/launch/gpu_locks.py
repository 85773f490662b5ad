"""Keeps the jobs of a multirun, and separate runs on one machine, off each other's GPUs."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_RETRY_SECONDS = 0.2


@contextmanager
def hold_gpus(
    uuids: Sequence[str], count: int, keep_waiting: Callable[[], None]
) -> Iterator[tuple[str, ...]]:
    """Any `count` of these. It takes all or none, so that two runs never hold half of what each needs."""
    while True:
        with ExitStack() as held:
            taken: list[str] = []
            for uuid in uuids:
                if len(taken) < count and _try_to_lock(uuid, held):
                    taken.append(uuid)
            if len(taken) == count:
                yield tuple(taken)
                return
        keep_waiting()
        time.sleep(_RETRY_SECONDS * (1 + os.getpid() % 7 / 7))  # uneven, or two runs could retry in step


def _try_to_lock(uuid: str, held: ExitStack) -> bool:
    path = Path(tempfile.gettempdir()) / f"matrix-{uuid.replace('/', '_')}.lock"
    with suppress(FileExistsError):  # in a sticky folder, another user's file cannot be opened to create
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
        path.chmod(0o644)
    try:
        fcntl.flock(held.enter_context(path.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
