"""Expands a sweep into points of the matrix."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from matrix.config.axes import Axes, canonical_checks
from matrix.config.settings import AXES, Selection, Settings, SweepFile
from matrix.config.yaml_file import load_yaml
from runners.cell import ALL_CHECKS, CHECKS, Check, Tolerance
from runners.errors import UsageError, unknown
from runners.schema import validate

MAX_CELLS = 100_000
DEFAULTS = {
    "model": ("qwen2",),
    "dtype": ("fp32",),
    "layout": ("single",),
    "backend": ("megatron",),
    "input": ("random",),
}
Values = Mapping[str, tuple[str, ...]]


class Point(NamedTuple):
    model: str
    dtype: str
    layout: str
    backend: str
    input: str

    def matches(self, values: Values) -> bool:
        return all(getattr(self, axis) in names for axis, names in values.items())


@dataclass(frozen=True)
class Entry:
    """What a sweep asks of one point."""

    checks: tuple[Check, ...]
    names_checks: bool  # the checks were asked for by name, so each must be measured in some cell
    expected_failures: Mapping[Check, str]
    tolerances: Mapping[Check, Tolerance]

    def joined(self, other: "Entry") -> "Entry":
        checks = tuple(check for check in ALL_CHECKS if check in self.checks + other.checks)
        return replace(
            self, checks=checks, expected_failures={**other.expected_failures, **self.expected_failures}
        )


def expand(settings: Settings, axes: Axes) -> dict[Point, Entry]:
    entries: dict[Point, Entry] = {}
    for name in settings.sweep.name or [None]:
        _add(entries, _Expansion(settings, axes).of(name, ()))
    return entries


def _add(entries: dict[Point, Entry], more: Iterator[tuple[Point, Entry]]) -> None:
    for point, entry in more:
        entries[point] = entries[point].joined(entry) if point in entries else entry
        _refuse_above_limit(len(entries))


def _refuse_above_limit(num_cells: int) -> None:
    if num_cells > MAX_CELLS:
        raise UsageError(f"The sweep has over {MAX_CELLS:,} cells. Split it into several.")


class _Expansion:
    def __init__(self, settings: Settings, axes: Axes) -> None:
        self.settings, self.axes = settings, axes
        self.typed = self._canonical(settings.sweep.axes) | self._canonical(settings.axis)
        checks = settings.checks if settings.checks is not None else settings.sweep.checks
        self.checks = None if checks is None else canonical_checks(checks)

    def _canonical(self, selection: Selection) -> dict[str, tuple[str, ...]]:
        values = {}
        for axis, names in selection.given().items():
            if not names:
                raise UsageError(f"The sweep is empty: its list of {axis}s has no entry.")
            values[axis] = tuple(dict.fromkeys(self.axes.canonical(axis, name) for name in names))
        return values

    def of(self, name: str | None, parents: tuple[str, ...]) -> Iterator[tuple[Point, Entry]]:
        sweep, origin = SweepFile(), "The command line"
        if name is not None:
            name = self.axes.catalog.require("sweep", name)
            if name in parents:
                raise UsageError(f"The sweep {name} holds itself, through {parents[-1]}.")
            origin = str(path := self.axes.catalog.file("sweep", name))
            sweep = validate(SweepFile, load_yaml(path), path)
            if not (sweep.axes.given() or sweep.include or sweep.sweeps):
                raise UsageError(
                    f"{origin}: the sweep is empty. Give it models, dtypes, layouts and backends."
                )
        if not parents:
            typed = self.settings.sweep.model_fields_set & {
                "exclude",
                "include",
                "expect",
                "sweeps",
                "tolerances",
            }
            sweep = sweep.but(**{key: getattr(self.settings.sweep, key) for key in typed})
        inner = [pair for other in sweep.sweeps or () for pair in self.of(other, (*parents, name or ""))]
        try:
            return iter(self._entries(sweep, inner))
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    def _entries(self, sweep: SweepFile, inner: list[tuple[Point, Entry]]) -> list[tuple[Point, Entry]]:
        own = self._canonical(sweep.axes)
        values = DEFAULTS | own | self.typed
        entry = self._entry(sweep, None)
        includes = [self._canonical(each) for each in sweep.include or ()]
        listed = {name for each in (own, self.typed, *includes) for name in each.get("model", ())} | {
            point.model for point, _ in inner
        }
        excludes = [self._pattern(each, "exclude", listed) for each in sweep.exclude or ()]
        has_grid = bool(own) or not (includes or sweep.sweeps)
        pairs = [*inner, *((point, entry) for point in (_product(values) if has_grid else ()))]
        pairs = [(point, each) for point, each in pairs if not any(map(point.matches, excludes))]
        for include, written in zip(includes, sweep.include or (), strict=True):
            entry = self._entry(sweep, written.checks)
            pairs += [(point, entry) for point in _product(values | include) if point.matches(self.typed)]
            _refuse_above_limit(len(pairs) // 2)
        for expectation in sweep.expect or ():
            pattern = self._pattern(expectation, "expect", listed)
            failures = dict.fromkeys(canonical_checks(expectation.check or ()), expectation.reason)
            pairs = [
                (
                    point,
                    replace(each, expected_failures={**each.expected_failures, **failures})
                    if point.matches(pattern)
                    else each,
                )
                for point, each in pairs
            ]
        return pairs

    def _entry(self, sweep: SweepFile, own_checks: tuple[str, ...] | None) -> Entry:
        named = sweep.checks if own_checks is None else own_checks
        checks = self.checks or (None if named is None else canonical_checks(named))
        return Entry(checks or CHECKS, checks is not None, {}, sweep.tolerances)

    def _pattern(self, selection: Selection, key: str, listed_models: set[str]) -> Values:
        try:
            values = self._canonical(selection)
            known_models = {*listed_models, *self.axes.catalog.names("model")}
            for model in set(values.get("model", ())) - known_models:
                raise unknown("model", model, known_models)
            for name in values.get("input", ()):
                self.axes.input(name)
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from None
        if not values and key == "exclude":
            raise UsageError("exclude: an entry with no axis would match every cell.")
        return values


def _product(values: Values) -> Iterator[Point]:
    _refuse_above_limit(math.prod(map(len, values.values())))
    return map(Point._make, itertools.product(*(values[axis] for axis in AXES)))
