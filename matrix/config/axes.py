"""Turns the names on each axis, as people type them, into one spelling and then into values."""

import functools
import itertools
import os
from pathlib import Path

from matrix.config.backend.backend_file import load_backend
from matrix.config.backend.commands import check_command
from matrix.config.backend.vary import JOINT, BackendRows, split_row
from matrix.config.catalog import Catalog
from matrix.config.data.indexed import is_prefix
from matrix.config.data.input_file import InputFile, from_config, from_path
from matrix.config.files.yaml_file import load_fields
from runners.base.schema import validate
from runners.cell import ALL_CHECKS, Backend, Check, Dtype
from runners.errors import UsageError, prefixed, unknown
from runners.layout import Layout, parse_layout

_DTYPE_ALIASES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


class AxisResolver:
    """Resolves names against the catalog. Each file is read once, however many cells use it."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.canonical = functools.cache(self._canonical)
        self.layout = functools.cache(self._layout)
        self.dtype = functools.cache(self._dtype)
        self.input = functools.cache(self._input)
        self.backend = functools.cache(self._backend)
        self._backend_file = functools.cache(functools.partial(load_backend, catalog))

    def _canonical(self, axis: str, typed: str) -> str:
        if axis == "layout":
            return self.layout(typed).name
        if axis == "input" and self._is_input_file(typed):
            return typed
        if axis == "dtype" and not self.catalog.name_of(axis, typed):
            bare = typed.lower().removeprefix("torch.")
            typed = _DTYPE_ALIASES.get(bare, typed)
        if self.catalog.name_of(axis, typed) is None:
            if axis == "backend" and JOINT in typed:
                return self.rows(typed).spelling
            if axis == "model":
                return typed.rstrip("/") or typed
            path = Path(os.path.expanduser(typed))
            if axis == "input" and (path.suffix or os.path.exists(path) or is_prefix(path)):
                return typed
        return self.catalog.require(axis, typed)

    def rows(self, typed: str) -> BackendRows:
        """The rows that a backend's name stands for: all that its `vary` makes, or those that it picks."""
        file, words = (typed, []) if self.catalog.name_of("backend", typed) else split_row(typed)
        return BackendRows.pick(self._backend_file(self.catalog.require("backend", file)), words)

    def one_row(self, typed: str) -> str:
        first, *others = itertools.islice(self.rows(typed).names(), 2)
        if others:
            raise UsageError(f"{typed} has several rows. Name one, such as {first}.")
        return first

    def _backend(self, name: str) -> Backend:
        rows = self.rows(name)
        backend = rows.first_backend()
        check_command(backend, self.catalog.file("backend", rows.file.name))
        return backend

    def _layout(self, typed: str) -> Layout:
        if not (name := self.catalog.name_of("layout", typed)):
            return parse_layout(typed)
        path = self.catalog.file("layout", name)
        layout = validate(Layout, load_fields(path), path)
        with prefixed(str(path)):
            return layout.checked(name)

    def _dtype(self, name: str) -> Dtype:
        path = self.catalog.file("dtype", name)
        return validate(Dtype, {**load_fields(path), "name": name}, path)

    def _input(self, name: str) -> InputFile:
        if self._is_input_file(name) or not self.catalog.name_of("input", name):
            return from_path(name)
        return from_config(name, self.catalog.file("input", name))

    def _is_input_file(self, typed: str) -> bool:
        """Whether a file hides the config of its name, as `./chat.yaml` hides the shipped `chat`."""
        path = Path(typed).expanduser()
        name = self.catalog.name_of("input", typed)
        if not (name and path.suffix and path.is_file()):
            return False
        return not path.samefile(self.catalog.file("input", name))


def canonical_checks(typed: tuple[str, ...]) -> tuple[Check, ...]:
    """Validates the names of checks, and returns them in the order of the report."""
    for name in typed:
        if name.lower() not in ALL_CHECKS:
            raise unknown("check", name, ALL_CHECKS)
    if not typed:
        raise UsageError(f"The list of checks is empty. Choose from: {', '.join(ALL_CHECKS)}.")
    return tuple(check for check in ALL_CHECKS if check in map(str.lower, typed))
