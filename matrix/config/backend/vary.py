"""A backend file's `vary`, and the rows that it makes. A row is a backend named `file+option=value+...`."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runners.base.dotted import flattened, is_within, merge_options, nested
from runners.cell import Backend
from runners.errors import UsageError, unknown

JOINT = "+"
UNSET = "null"
DEFAULTS = "defaults"  # the row that sets no option
Choices = dict[str, dict[str, Any]]  # label: the options that it sets, by dotted path


def read_vary(typed: Any, file: Path) -> dict[str, Choices]:
    if not isinstance(typed, dict):
        raise UsageError(f"{file}: vary takes options with their values, as in {{option: [null, true]}}.")
    return {axis: _choices(axis, values, file) for axis, values in _axes(typed)}


def _axes(typed: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in typed.items():
        is_section = isinstance(value, dict) and value
        yield from _axes(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]


def refuse_clashes(vary: Mapping[str, Choices], file: Path) -> None:
    """Refuses two axes that set one option: one value would be lost, and the row's name claim both."""
    settings = [
        (axis, path, value)
        for axis, choices in vary.items()
        for options in choices.values()
        for path, value in options.items()
        if value is not None
    ]
    for (axis, path, value), (other, other_path, other_value) in itertools.permutations(settings, 2):
        if axis != other and is_within(other_path, path) and value != other_value:
            raise UsageError(f"{file}: vary: {axis} and {other} both set {path}. Make them one list.")


def _choices(axis: str, values: Any, file: Path) -> Choices:
    if not re.fullmatch(r"[\w.-]+", axis):
        raise UsageError(f"{file}: vary: {axis!r} is not an option's name or a dotted path.")
    if not (isinstance(values, list) and values):
        raise UsageError(f"{file}: vary: {axis} needs a list of values, as in [null, true].")
    choices: Choices = {}
    for value in values:
        is_set = isinstance(value, dict) and value.keys() == {"name", "options"}
        if is_set and not isinstance(value["options"], dict):
            raise UsageError(f"{file}: vary: the options of {value['name']} must be keys and values.")
        label = _label(value["name"] if is_set else value)
        options = dict(flattened(value["options"] if is_set else {axis: value}))
        if choices.setdefault(label, options) != options:
            raise UsageError(
                f"{file}: vary: two values of {axis} read as {label}. Give each a `name` and `options`."
            )
    return choices


def _label(value: Any) -> str:
    if isinstance(value, dict):
        return "-".join(f"{_label(key)}:{_label(child)}" for key, child in value.items()) or "empty"
    if isinstance(value, list):
        return "-".join(map(_label, value)) or "empty"
    return UNSET if value is None else re.sub(r"[^\w.:/-]+", "_", str(value).lower()) or "empty"


def over_inherited_vary(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Choices]:
    """A file's axes and the inherited ones. `vary: {}` drops those, and so does setting their option."""
    if own.get("vary") == {}:
        return {}
    options = own.get("options")
    fixed = dict(flattened(options)) if isinstance(options, dict) else {}
    inherited = {
        axis: choices
        for axis, choices in base.get("vary", {}).items()
        if not any(fixed.keys() & changes.keys() for changes in choices.values())
    }
    return inherited | own.get("vary", {})


def split_row(name: str) -> tuple[str, list[str]]:
    file, *words = (word.strip() for word in name.split(JOINT))
    return file, words


def row_matches(row: str, pattern: str) -> bool:
    """Whether the row has every value that the pattern names. A file's name alone matches all its rows."""
    file, words = split_row(row)
    wanted_file, wanted = split_row(pattern)
    axes = {word.partition("=")[0] for word in words}
    return file == wanted_file and all(
        word.partition("=")[0] not in axes if word.endswith(f"={UNSET}") else word in words for word in wanted
    )


@dataclass(frozen=True)
class BackendRows:
    """Some of the rows of one backend file. A file with no `vary` has one, of its own name."""

    file: Backend
    labels: Mapping[str, tuple[str, ...]]  # by axis
    spelling: str

    @classmethod
    def pick(cls, file: Backend, words: Sequence[str]) -> "BackendRows":
        """The rows that `option=value` words pick, or all. Other axes are unset where they can be."""
        if words and not file.vary:
            raise UsageError(f"{file.name} has no `vary`, so it has no row {JOINT.join(words)}.")
        axes = {axis.lower(): axis for axis in file.vary}
        named = {}
        for word in (word.lower() for word in words if word.lower() != DEFAULTS):
            typed, _, label = (part.strip() for part in word.partition("="))
            if typed not in axes:
                raise unknown(f"option that {file.name} varies", typed, file.vary)
            if label not in file.vary[axes[typed]]:
                raise unknown(f"value of {typed}", label, file.vary[axes[typed]])
            named[axes[typed]] = label
        labels = {axis: tuple(choices) for axis, choices in file.vary.items()}
        if not words:
            return cls(file, labels, file.name)
        for axis in labels:
            if axis in named or UNSET in labels[axis]:
                labels[axis] = (named.get(axis, UNSET),)
        spelt = [f"{axis}={named[axis]}" for axis in file.vary if axis in named] or [DEFAULTS]
        return cls(file, labels, JOINT.join([file.name, *spelt]))

    def __len__(self) -> int:
        return min(1 << 62, math.prod(map(len, self.labels.values())))

    def names(self) -> Iterator[str]:
        return map(self.name, itertools.product(*self.labels.values()))

    def name(self, labels: Sequence[str]) -> str:
        words = [f"{axis}={label}" for axis, label in zip(self.labels, labels, strict=True) if label != UNSET]
        return JOINT.join([self.file.name, *(words or [DEFAULTS])]) if self.labels else self.file.name

    def first_backend(self) -> Backend:
        chosen = {axis: labels[0] for axis, labels in self.labels.items()}
        given = (item for axis, label in chosen.items() for item in self.file.vary[axis][label].items())
        changes = {path: value for path, value in given if value is not None}
        options = self.file.options
        for path, value in changes.items():
            options = merge_options(options, nested(path, value))
        # Unset what only other rows set, or an inherited value would make this row the same as one of them.
        paths = (path for choices in self.file.vary.values() for row in choices.values() for path in row)
        unset = [path for path in dict.fromkeys(paths) if not any(is_within(own, path) for own in changes)]
        name = self.name(list(chosen.values()))
        return self.file.but(name=name, options=options, vary={}, varied=tuple(changes), unset=tuple(unset))
