"""How a command ends: signals, errors and exit codes."""

import errno
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runners.errors import UsageError


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C. Later signals are ignored, so that they cannot cut the reports short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    signals = (signal.SIGINT, signal.SIGTERM)

    def interrupt(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = [signal.signal(number, interrupt) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)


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


def exit_code_of(command: Callable[[], int]) -> int:
    for stream in (sys.stdout, sys.stderr):
        # A character that the terminal cannot encode is escaped, so that the report is still printed.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return command()
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # piped into `head`
        return 1
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(
                f"error: The disk is full{_at(error)}. Make room, then run again with resume=true.",
                file=sys.stderr,
            )
            return 1
        print(f"error: {error.strerror or error}{_at(error)}.", file=sys.stderr)
        return 2


def _at(error: OSError) -> str:
    return f" at {error.filename}" if error.filename else ""
