"""Puts code around a library's function, and keeps that code's exceptions apart from the script's."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class RaisedInHook(BaseException):
    """Carries an exception of ours out through the script, whose handlers take only an `Exception`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def ours(hook: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function that runs within the script, and calls none of the script's code."""

    @functools.wraps(hook)
    def marked(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        try:
            return hook(*arguments, **options)
        except Exception as error:
            raise RaisedInHook(error) from error

    return marked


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
