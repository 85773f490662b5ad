"""The errors that are shown as a reason, without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UsageError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


class TooOld(UsageError):
    """A backend has a release that matrix cannot drive."""


class Untestable(Exception):
    """A model cannot be described or shrunk. Its cells are `unjudged`, with this message as the reason."""


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Puts `place` before the message of a `UsageError` that is raised inside."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def summarize(error: BaseException) -> str:
    text = " ".join(str(error).split())[:600]
    if isinstance(error, UsageError | Untestable):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return f"out of memory: {text}"
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in text:
        return f"the disk is full: {text}"
    return f"{type(error).__name__}: {text}"


def first_few(names: Sequence[str], limit: int) -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def unknown(what: str, name: str, choices: Iterable[str], hint: str = "") -> UsageError:
    options = sorted(set(choices))
    nearest = difflib.get_close_matches(name.lower(), options, n=1, cutoff=0.5)
    parts = [f"Unknown {what} {name!r}."]
    if nearest:
        parts.append(f"Did you mean {nearest[0]!r}?")
    if options and (len(options) <= 20 or not nearest):
        parts.append(f"Choose from: {', '.join(options[:40])}{', ...' if options[40:] else '.'}")
    return UsageError(" ".join([*parts, hint]).strip())
