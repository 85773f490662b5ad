"""Records whether each function, method or class in `must_call` ran, and no other that shares its code."""

import functools
import inspect
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from runners.base.import_path import resolve
from runners.errors import UsageError

# The methods through which a module, an autograd Function, a Triton kernel or another callable is run.
_METHODS = ("forward", "run", "__call__")
# torch has no public hook for what `torch.compile` traces. This gets each function's code, as `f_code`.
_DYNAMO_TRACES = "InstructionTranslatorBase.__init__"


@dataclass(frozen=True)
class EntryPoint:
    """A function whose call counts. With `accepts`, it counts only for a first argument that passes."""

    function: Any  # written in Python, or a builtin
    accepts: Callable[[Any], bool] | None = None

    def counts(self, frame: FrameType) -> bool:
        return not self.accepts or any(map(self.accepts, _first_argument(frame)))


class CallWatch:
    """Records which of the named functions and classes get called, whatever name a patch gave them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._called: set[str] = set()
        # By the id of a Python function's code, or of a builtin.
        self._entries: dict[int, list[tuple[str, EntryPoint]]] = defaultdict(list)
        self._caches: dict[str, tuple[Any, int]] = {}
        # All are resolved first, because finding an entry point may give a class a method of its own.
        for name, (target, owner) in {name: (resolve(name), _owner_of(name)) for name in names}.items():
            if hasattr(target, "cache_info"):  # `functools.cache` makes no frame, but counts its calls
                self._caches[name] = target, _num_calls(target)
            else:
                for entry in entry_points(name, target, owner):
                    self._entries[self._key(entry.function)].append((name, entry))
        self._watched = {name for entries in self._entries.values() for name, _ in entries}

    def _key(self, function: Any) -> int:
        if inspect.isbuiltin(function):
            return id(function)
        # A frame shows only its code, which all closures of one factory or decorator share. With a copy of
        # its own, the code stands for this one function.
        if id(function.__code__) not in self._entries:
            function.__code__ = function.__code__.replace()
        return id(function.__code__)

    @property
    def called(self) -> list[str]:
        cached = (name for name, (target, before) in self._caches.items() if _num_calls(target) != before)
        return sorted({*self._called, *cached})

    def start(self) -> None:
        if self._watched:
            import torch  # a class is inspected in a job that need not load it

            # On a GPU, autograd would run the backward pass on threads of its own, which no profile reaches.
            torch.autograd.set_multithreading_enabled(False)
            threading.setprofile(self._on_event)
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and frame.f_code.co_qualname == _DYNAMO_TRACES:
            # A compiled function runs as a graph, with no frame. Dynamo traces it when it is first called.
            entries = self._entries.get(id(frame.f_locals.get("f_code")), ())
            names = [name for name, entry in entries if not entry.accepts]
        elif event in ("call", "c_call"):
            entries = self._entries.get(id(frame.f_code if event == "call" else argument), ())
            names = [name for name, entry in entries if name not in self._called and entry.counts(frame)]
        else:
            return
        if names and not _is_importing(frame):
            self._called.update(names)
        if self._called == self._watched:
            sys.setprofile(None)


def _owner_of(name: str) -> Any:
    parent = re.sub("[.:]?[^.:]*$", "", name)
    return resolve(parent) if parent else None


def _num_calls(cached: Any) -> int:
    return cached.cache_info().hits + cached.cache_info().misses


def _is_importing(frame: FrameType) -> bool:
    """A call that a module makes as it is imported does not show that the model uses the function."""
    return any(caller.f_code.co_qualname == "_find_and_load" for caller, _ in traceback.walk_stack(frame))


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
        # A partial has no frame, and others may call its function. So it is made to call through a new one.
        own = _forwarder(target.func)
        # Changed in place, since a patch has installed this object already. `func` has no other setter.
        target.__setstate__((own, target.args, target.keywords, vars(target)))  # type: ignore[attr-defined]
        return [EntryPoint(own)]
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
    # A method that the class inherits, or has merely assigned from another class, was not written in it.
    own_name = cls.__module__, f"{cls.__qualname__}.{method}"
    if method in vars(cls) and (function.__module__, function.__qualname__) == own_name:
        return [EntryPoint(function)]
    if isinstance(inspect.getattr_static(cls, method), staticmethod):
        # Its arguments do not say through which class it was reached, so this class gets a copy of its own.
        own = _forwarder(function)
        setattr(cls, method, staticmethod(own))
        return [EntryPoint(own)]
    return [EntryPoint(function, lambda first: isinstance(first, cls))]


def _of_bound_method(method: Any) -> list[EntryPoint]:
    receiver = method.__self__
    function = method.__func__
    # All autograd Functions share one `apply`, which stands for the Function itself.
    if inspect.isclass(receiver) and method.__name__ == "apply" and _defines(receiver, "forward"):
        return _of_method(receiver, "forward")
    if not inspect.isfunction(function):
        return []
    if inspect.isclass(receiver):
        return [EntryPoint(function, lambda first: inspect.isclass(first) and issubclass(first, receiver))]
    return [EntryPoint(function, lambda first: first is receiver)]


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
