"""Puts code around a library's function."""

import functools
from collections.abc import Callable
from typing import Any


def around(name: str, *owners: Any) -> Callable[[Callable[..., Any]], None]:
    """The decorated function replaces `name` in each owner. Its first argument is the original."""

    def install(wrapper: Callable[..., Any]) -> None:
        for owner in owners:
            setattr(owner, name, _bound(wrapper, getattr(owner, name)))

    return install


def _bound(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return wrapped
