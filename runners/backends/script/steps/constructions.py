"""Remembers the arguments of each new optimizer, so that the judge can make another like it."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

ARGUMENTS: WeakKeyDictionary[Optimizer, tuple[list[Any], dict[str, Any]]] = WeakKeyDictionary()


def watch_constructions() -> None:
    # Only `__new__` sees the arguments of every subclass.
    def new(kind: type[Optimizer], /, *arguments: Any, **options: Any) -> Optimizer:
        optimizer = object.__new__(kind)
        ARGUMENTS[optimizer] = _copied(list(arguments)), _copied(options)
        return optimizer

    Optimizer.__new__ = staticmethod(new)


def _copied(value: Any) -> Any:
    """The optimizer and its schedule add keys to the groups that it is given."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is not dict:
        return value
    if isinstance(value.get("params"), Iterator):
        value["params"] = list(value["params"])  # as torch is about to do
    return {key: _copied(member) for key, member in value.items()}
