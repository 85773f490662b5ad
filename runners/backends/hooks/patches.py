"""Applies the user's patches, and records whether the functions listed in `must_call` are called."""

import inspect
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType
from typing import Any

from runners.backends.hooks.entry_points import EntryPoint, entry_points
from runners.base.import_path import extend_path, resolve
from runners.cell import Backend
from runners.errors import UsageError

# torch has no public hook for what `torch.compile` traces. This gets each function's code, as `f_code`.
_DYNAMO_TRACES = "InstructionTranslatorBase.__init__"


def add_plugin_paths(backend: Backend) -> None:
    named = (*backend.patches.before_build, *backend.patches.after_build, *backend.must_call)
    extend_path(backend.plugin_paths, filter(None, (backend.target, backend.build, backend.export, *named)))


def apply_patches(names: Iterable[str], *arguments: Any) -> None:
    """Call each patch with `arguments`, or with none if its signature has no parameters."""
    for name in names:
        patch = resolve(name)
        patch(*arguments[: None if inspect.signature(patch).parameters else 0])


def refuse_options_with_build(names: Iterable[str]) -> None:
    for name in names:
        raise UsageError(
            f"The option {name} would have no effect, since `build` makes the model. Set it there."
        )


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
