"""Loads the user's code, and watches that it runs."""

import inspect
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from runners.cell import Backend
from runners.errors import UsageError
from runners.records import file_digest


def add_plugin_paths(backend: Backend) -> None:
    """At the end of the path, so that a user's own `runners/` or `conf/` shadows nothing."""
    sys.path += [str(path) for path in backend.plugin_paths if str(path) not in sys.path]


def resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot load {name}: {error}. Plugins load from the working folder, the config folder "
            "and installed packages."
        ) from error


def apply_patches(names: Iterable[str], *arguments: Any) -> None:
    """A patch may leave the arguments out of its signature."""
    for name in names:
        patch = resolve(name)
        patch(*arguments[: None if inspect.signature(patch).parameters else 0])


class CallWatch:
    """Sees calls by code object, so it does not matter under which name a function was installed."""

    def __init__(self, names: Iterable[str]) -> None:
        self.called: list[str] = []
        self._pending: dict[int, list[str]] = {}
        for name in names:
            self._pending.setdefault(id(_code_of(name)), []).append(name)

    def start(self) -> None:
        if self._pending:
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and id(frame.f_code) in self._pending:
            self.called += self._pending.pop(id(frame.f_code))
            if not self._pending:
                sys.setprofile(None)


def _code_of(name: str) -> CodeType:
    target = resolve(name)
    # A module class or an autograd function has run when its forward has.
    function = inspect.unwrap(getattr(target, "forward", target))
    if not hasattr(function, "__code__"):
        raise UsageError(
            f"must_call: {name} is not a Python function. Name the Python function that calls it."
        )
    return function.__code__


def unversioned_code() -> dict[str, str]:
    """The loaded files that can change while every version number stays: plugins and editable installs."""
    installed = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)
    files = {
        vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)
    }
    return {
        file: file_digest(Path(file))
        for file in files
        if isinstance(file, str)
        and os.path.isabs(file)
        and not file.startswith(installed)
        and "site-packages" not in file
        and "dist-packages" not in file
        and not os.path.basename(file).startswith("_remote_module_")  # torch writes these at import
    }
