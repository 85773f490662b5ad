"""Says where in the user's input an error lies."""

from collections.abc import Iterator
from contextlib import contextmanager

from runners.errors import UsageError


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Puts `place` before the message of a `UsageError` that is raised inside."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
