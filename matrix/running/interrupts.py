"""How a command ends: signals, errors and exit codes."""

import atexit
import errno
import gc
import io
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from runners.errors import UsageError

INTERRUPTED = 130  # the exit code
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class HungUp(KeyboardInterrupt):
    """The terminal has gone, as when an ssh session drops."""


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP act as Ctrl-C. Later signals cannot cut the reports short."""
    if not _takes_signals():
        yield
        return

    def interrupt(number: int, _frame: object) -> None:
        ignore_interrupts()
        raise HungUp if number == signal.SIGHUP else KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _INTERRUPTS}
    for number, handler in before.items():
        if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # nohup asks the run to go on
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def ignore_interrupts() -> None:
    """Ignores Ctrl-C, SIGTERM and SIGHUP until the `interruptible` block ends."""
    if _takes_signals():
        for number in _INTERRUPTS:
            signal.signal(number, signal.SIG_IGN)


def _takes_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def stopping_first(*signals: int) -> Iterator[list[int]]:
    """Interrupts the block on any of the signals, and yields the list of those received.

    Once the block has cleaned up, each is raised again for the handler that it had before.
    """
    received: list[int] = []
    may_interrupt = True

    def interrupt(number: int, _frame: object) -> None:
        nonlocal may_interrupt
        received.append(number)
        if may_interrupt:
            may_interrupt = False
            raise KeyboardInterrupt

    before = [signal.signal(number, interrupt) for number in signals]
    try:
        yield received
    except KeyboardInterrupt:
        if not received:
            raise
    finally:
        may_interrupt = False
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
    for number in dict.fromkeys(received):
        signal.raise_signal(number)


class _Output(io.FileIO):
    """Drops what nobody can read. A terminal that has hung up, or a closed pipe, must not end a run."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            return len(data)


def _forgiving(stream: TextIO) -> TextIO:
    if not stream or stream not in (sys.__stdout__, sys.__stderr__):
        return stream
    raw = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    # A character that the terminal cannot encode is escaped, so that the report is still printed.
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def exit_code_of(command: Callable[[], int]) -> int:
    sys.stdout = _forgiving(sys.stdout)
    sys.stderr = _forgiving(sys.stderr)
    atexit.register(gc.freeze)  # else Python scans every result on its way out, for seconds in a large sweep
    return shown_failure(command)


def shown_failure(command: Callable[[], int]) -> int:
    """The command's exit code. What it raises is printed."""
    try:
        return command()
    except UsageError as error:
        _complain(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        place = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _complain(f"error: The disk is full{place}. Make room, then run again with resume=true.")
            return 1
        _complain(f"error: {error.strerror or error}{place}.")
        return 2
    except Exception:
        _complain(traceback.format_exc().rstrip())
        return 1


def _complain(message: str) -> None:
    # Imported here, since a command imports this module before it withdraws an earlier verdict.
    from runners.privacy.redactor import redact_message

    print(redact_message(message), file=sys.stderr)
