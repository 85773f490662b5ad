"""How to tell that one very function, method or class ran, and no other that shares its code."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

from runners.errors import UsageError

# The methods through which a module, an autograd Function, a Triton kernel or another callable is run.
_METHODS = ("forward", "run", "__call__")


@dataclass(frozen=True)
class EntryPoint:
    """A function whose call counts. With `accepts`, it counts only for a first argument that passes."""

    function: Any  # written in Python, or a builtin
    accepts: Callable[[Any], bool] | None = None

    def counts(self, frame: FrameType) -> bool:
        return not self.accepts or any(map(self.accepts, _first_argument(frame)))


def entry_points(name: str, target: Any, owner: Any) -> list[EntryPoint]:
    """`owner` is the module, class or object in which `name` found `target`."""
    if found := _find(target, owner, name.replace(":", ".").rpartition(".")[2]):
        return found
    raise UsageError(
        f"must_call: {name} is a {type(target).__name__} whose calls Python cannot see. "
        "Name the Python function that calls it."
    )


def _find(target: Any, owner: Any = None, attribute: str = "") -> list[EntryPoint]:
    if inspect.isfunction(target):
        return _of_method(owner, attribute) if inspect.isclass(owner) else [EntryPoint(target)]
    if inspect.isbuiltin(target):
        return [EntryPoint(target)]
    if inspect.ismethod(target):
        return _of_bound_method(target)
    if isinstance(target, functools.partial):
        return [_reroute(target)]
    if inspect.isclass(target):
        method = next((method for method in _METHODS if _defines(target, method)), None)
        return _of_method(target, method) if method else []
    methods = (getattr(target, method, None) for method in _METHODS)
    return [entry for method in methods if inspect.ismethod(method) for entry in _of_bound_method(method)]


def _defines(cls: type, method: str) -> bool:
    return any(method in vars(base) for base in cls.__mro__)


def _of_method(cls: type, method: str) -> list[EntryPoint]:
    function = getattr(cls, method)
    if not inspect.isfunction(function):
        return _find(function)
    # What was written in this class counts wherever it runs: a patch may lend it to the model's own modules.
    if _was_written_in(cls, method, function):
        return [EntryPoint(function)]
    if isinstance(inspect.getattr_static(cls, method), staticmethod):
        # Its arguments do not say through which class it was reached, so this class gets a copy of its own.
        setattr(cls, method, staticmethod(own := _forwarder(function)))
        return [EntryPoint(own)]
    return [EntryPoint(function, lambda first: isinstance(first, cls))]


def _was_written_in(cls: type, method: str, function: FunctionType) -> bool:
    """False for a method that the class inherits, or has merely assigned from another class."""
    own_name = cls.__module__, f"{cls.__qualname__}.{method}"
    return method in vars(cls) and (function.__module__, function.__qualname__) == own_name


def _of_bound_method(method: Any) -> list[EntryPoint]:
    receiver, function = method.__self__, method.__func__
    # All autograd Functions share one `apply`, which stands for the Function itself.
    if inspect.isclass(receiver) and method.__name__ == "apply" and _defines(receiver, "forward"):
        return _of_method(receiver, "forward")
    if not inspect.isfunction(function):
        return []
    if inspect.isclass(receiver):
        return [EntryPoint(function, lambda first: inspect.isclass(first) and issubclass(first, receiver))]
    return [EntryPoint(function, lambda first: first is receiver)]


def _reroute(partial: functools.partial[Any]) -> EntryPoint:
    """A partial has no frame, and others may call its function. So it is made to call through a new one."""
    own = _forwarder(partial.func)
    # Changed in place, since a patch has installed this object already. `func` has no other setter.
    partial.__setstate__((own, partial.args, partial.keywords, vars(partial)))  # type: ignore[attr-defined]
    return EntryPoint(own)


def _forwarder(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return forward


def _first_argument(frame: FrameType) -> tuple[Any, ...]:
    """The first positional argument of a call that has just begun, or nothing."""
    arguments = inspect.getargvalues(frame)
    if frame.f_code.co_argcount:
        return (arguments.locals[arguments.args[0]],)
    return arguments.locals[arguments.varargs][:1] if arguments.varargs else ()
