"""Loads the user's code, and records whether the functions listed in `must_call` are called."""

import importlib.util
import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from runners.cell import Backend
from runners.errors import UsageError


def add_plugin_paths(backend: Backend) -> None:
    named = (*backend.patches.before_build, *backend.patches.after_build, *backend.must_call)
    extend_path(backend.plugin_paths, filter(None, (backend.target, backend.build, backend.export, *named)))


def extend_path(folders: Sequence[Path], names_to_load: Iterable[str]) -> None:
    """Append the folders to `sys.path`, where a user's own `runners/` or `conf/` cannot shadow ours."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    for name in names_to_load:
        _refuse_if_hidden(re.split("[.:]", name)[0], folders)


def _refuse_if_hidden(package: str, folders: Sequence[Path]) -> None:
    """Raise if a module earlier on `sys.path` has the user's module's name, and would be tested instead."""
    theirs = PathFinder.find_spec(package, [str(folder) for folder in folders])
    if package != "runners" and theirs and theirs.origin:
        found = importlib.util.find_spec(package)
        if found and found.origin and not Path(found.origin).samefile(theirs.origin):
            raise UsageError(
                f"{found.origin} hides {theirs.origin}. Rename yours, "
                f"or put it first with env: {{PYTHONPATH: ...}}."
            )


def resolve(name: str) -> Any:
    try:
        _import_modules_of(name)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot load {name}: {error}. Plugins load from the working folder, the config folder "
            "and installed packages."
        ) from error


def _import_modules_of(name: str) -> None:
    """Import the modules along a dotted name, so that an import error in one of them is raised as it is.

    `pkgutil.resolve_name` swallows that error and reports a missing attribute instead.
    """
    for prefix in itertools.accumulate(name.partition(":")[0].split("."), "{}.{}".format):
        try:
            importlib.import_module(prefix)
        except ModuleNotFoundError as error:
            if error.name != prefix:
                raise
            return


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
    """Records which of the named functions get called.

    It matches calls by code object, so a function is recognised under whatever name a patch installed it.
    """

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
    # For an `nn.Module` or an autograd `Function`, a call of its `forward` counts as a call of the class.
    function = inspect.unwrap(getattr(target, "forward", target))
    if not hasattr(function, "__code__"):
        raise UsageError(
            f"must_call: {name} is not a Python function. Name the Python function that calls it."
        )
    return function.__code__
