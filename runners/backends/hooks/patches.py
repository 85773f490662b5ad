"""Finds and applies the user's patches."""

import inspect
from collections.abc import Iterable
from typing import Any

from runners.base.import_path import extend_path, resolve
from runners.declared.backend import Backend
from runners.errors import UsageError


def add_plugin_paths(backend: Backend) -> None:
    named = (*backend.patches.before_build, *backend.patches.after_build, *backend.must_call)
    extend_path(backend.plugin_paths, filter(None, (backend.target, backend.build, backend.export, *named)))


def apply_patches(names: Iterable[str], *arguments: Any) -> None:
    """Call each patch with `arguments`, or with none if its signature has no parameters."""
    for name in names:
        patch = resolve(name)
        if inspect.signature(patch).parameters:
            patch(*arguments)
        else:
            patch()


def refuse_options_with_build(names: Iterable[str]) -> None:
    if name := next(iter(names), None):
        raise UsageError(
            f"The option {name} would have no effect, since `build` makes the model. Set it there."
        )
