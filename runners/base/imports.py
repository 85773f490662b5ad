"""Sets a hook on a module that the program may import later, or never."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Hook = TypeVar("_Hook", bound=Callable[[Any], None])


def after_import(name: str) -> Callable[[_Hook], _Hook]:
    """The decorated function gets the module once that has run, before its importer takes a name from it."""

    def register(hook: _Hook) -> _Hook:
        if module := sys.modules.get(name):
            hook(module)
        else:
            sys.meta_path.insert(0, _Finder(name, hook, is_early=False))
        return hook

    return register


def before_import(name: str, hook: Callable[[], None]) -> None:
    """Calls the hook just before the module runs, or now if it has run."""
    if sys.modules.get(name):
        hook()
    else:
        sys.meta_path.insert(0, _Finder(name, lambda _module: hook(), is_early=True))


class _Finder:
    def __init__(self, name: str, hook: Callable[[ModuleType], None], is_early: bool) -> None:
        self._name, self._hook, self._is_early = name, hook, is_early
        self._is_searching = self._has_run = False

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching or self._has_run:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            # A mere search for the module must not set the hook off, so it waits in the loader.
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._run(load, module)  # type: ignore[method-assign]
        return spec

    def _run(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._has_run = True
        for step in (self._hook, load) if self._is_early else (load, self._hook):
            step(module)
