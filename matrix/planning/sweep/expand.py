"""Expands a sweep into points of the matrix."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matrix.config.axes import AxisResolver, canonical_checks
from matrix.config.backend.known_faults import require_bound
from matrix.config.command_line.compose import JobRequest
from matrix.config.files.yaml_file import load_yaml
from matrix.config.settings import Expectation, Selection, SweepFile
from matrix.planning.sweep import points
from matrix.planning.sweep.points import Coverage, ObstacleOf, Point, Values
from runners.base.schema import validate
from runners.cell import ALL_CHECKS, CHECKS, Check, ExpectedFailure, Tolerance
from runners.errors import UsageError, prefixed, unknown

DEFAULTS = {
    "model": ("qwen2",),
    "dtype": ("fp32",),
    "layout": ("single",),
    "backend": ("megatron",),
    "input": ("random",),
}
_REPLACED_IF_TYPED = {"exclude", "include", "expect", "sweeps", "tolerances"}


@dataclass(frozen=True)
class SweepEntry:
    """What a sweep asks of one point."""

    checks: tuple[Check, ...]
    names_checks: bool  # the checks were asked for by name, so each must be measured in some cell
    expected_failures: Mapping[Check, ExpectedFailure]
    tolerances: Mapping[Check, Tolerance]
    is_one_of_seeds: bool = False  # its seed then goes into its id
    coverage: Coverage | None = None  # of the cover that picked it

    def joined(self, other: "SweepEntry") -> "SweepEntry":
        checks = tuple(check for check in ALL_CHECKS if check in self.checks + other.checks)
        return replace(
            self,
            checks=checks,
            expected_failures={**other.expected_failures, **self.expected_failures},
            coverage=self.coverage or other.coverage,
        )


_Entries = list[tuple[Point, SweepEntry]]  # a point may occur more than once
# For the names of some models and what is asked of their cells: why a cell is not supported.
Support = Callable[[Sequence[str], SweepEntry], ObstacleOf]


def expand(request: JobRequest, axes: AxisResolver, support: Support) -> dict[Point, SweepEntry]:
    entries: dict[Point, SweepEntry] = {}
    for name in request.settings.sweep.name or [None]:
        for point, entry in _Expansion(request, axes, support).of(name, (), SweepFile()):
            entries[point] = entries[point].joined(entry) if point in entries else entry
            points.refuse_above_limit(len(entries))
    # Two sweeps may each give one cell another seed.
    num_seeds = Counter(point._replace(seed=0) for point in entries)
    return {
        point: replace(entry, is_one_of_seeds=True) if num_seeds[point._replace(seed=0)] > 1 else entry
        for point, entry in entries.items()
    }


def _expected_failures(entry: Expectation) -> dict[Check, ExpectedFailure]:
    checks = canonical_checks(entry.check or ())
    max_error = require_bound(entry.max_error, checks, "expect")
    expected = ExpectedFailure(reason=entry.reason, max_error=max_error, covers_nan=entry.covers_nan)
    return dict.fromkeys(checks, expected)


class _Expansion:
    def __init__(self, request: JobRequest, axes: AxisResolver, support: Support) -> None:
        settings = request.settings
        self.settings = settings
        self.axes = axes
        self.support = support
        self.typed = self._canonical(settings.sweep.axes) | self._canonical(settings.axis)
        if request.names_seed:
            self.typed["seed"] = (settings.seed,)
        checks = settings.checks if settings.checks is not None else settings.sweep.checks
        self.checks = None if checks is None else canonical_checks(checks)

    def _canonical(self, selection: Selection) -> dict[str, tuple[Any, ...]]:
        values: dict[str, tuple[Any, ...]] = {}
        if selection.seed is not None:
            if not selection.seed:
                raise UsageError("The sweep is empty: its list of seeds has no entry.")
            values["seed"] = tuple(dict.fromkeys(selection.seed))
        for axis, names in selection.given().items():
            if not names:
                raise UsageError(f"The sweep is empty: its list of {axis}s has no entry.")
            values[axis] = tuple(dict.fromkeys(self.axes.canonical(axis, name) for name in names))
        return values

    def of(self, name: str | None, parents: tuple[str, ...], outer: SweepFile) -> _Entries:
        """The points of the sweep `name`, which lies within `parents`. `outer` is the last of those."""
        sweep, origin = SweepFile(), "The command line"
        if name is not None:
            name = self.axes.catalog.require("sweep", name)
            if name in parents:
                raise UsageError(f"The sweep {name} holds itself, through {parents[-1]}.")
            path = self.axes.catalog.file("sweep", name)
            origin = str(path)
            sweep = validate(SweepFile, load_yaml(path), path)
            if not (sweep.axes.given() or sweep.include or sweep.sweeps):
                raise UsageError(
                    f"{origin}: the sweep is empty. Give it models, dtypes, layouts and backends."
                )
        if not parents:
            typed = self.settings.sweep.model_fields_set & _REPLACED_IF_TYPED
            sweep = sweep.but(**{key: getattr(self.settings.sweep, key) for key in typed})
        sweep = sweep.but(
            seeds=outer.seeds if sweep.seeds is None else sweep.seeds,
            cover=self.settings.sweep.cover or sweep.cover or outer.cover,
        )
        within = (*parents, name or "")
        inner = [pair for other in sweep.sweeps or () for pair in self.of(other, within, sweep)]
        with prefixed(origin):
            return self._entries(sweep, inner)

    def _entries(self, sweep: SweepFile, inner: _Entries) -> _Entries:
        own = self._canonical(sweep.axes)
        values: dict[str, tuple[Any, ...]] = {**DEFAULTS, "seed": (self.settings.seed,), **own, **self.typed}
        includes = [self._canonical(include) for include in sweep.include or ()]
        listed = {name for selection in (own, self.typed, *includes) for name in selection.get("model", ())}
        listed |= {point.model for point, _ in inner}
        excludes = [self._pattern(exclude, "exclude", listed) for exclude in sweep.exclude or ()]
        has_grid = bool(sweep.axes.given()) or not (includes or sweep.sweeps)
        pairs = [*inner, *(self._grid(sweep, values, excludes) if has_grid else ())]
        pairs = [(point, entry) for point, entry in pairs if not any(map(point.matches, excludes))]
        for include, written in zip(includes, sweep.include or (), strict=True):
            entry = self._entry(sweep, written.checks, len({*values["seed"], *include.get("seed", ())}))
            included = points.product(values | include, self.axes)
            pairs += [(point, entry) for point in included if point.matches(self.typed)]
            points.refuse_above_limit(len(pairs) // 2)
        for expectation in sweep.expect or ():
            pattern = self._pattern(expectation, "expect", listed)
            failures = _expected_failures(expectation)
            for index, (point, entry) in enumerate(pairs):
                if point.matches(pattern):
                    expected = {**entry.expected_failures, **failures}
                    pairs[index] = point, replace(entry, expected_failures=expected)
        return pairs

    def _grid(self, sweep: SweepFile, values: Values, excludes: list[Values]) -> _Entries:
        entry = self._entry(sweep, None, len(values["seed"]))
        if sweep.cover != "pairs":
            return [(point, entry) for point in points.product(values, self.axes)]
        unsupported = self.support(values["model"], entry)

        def obstacle_of(point: Point) -> str | None:
            excluding = (f"exclude {exclude}" for exclude in excludes if point.matches(exclude))
            return next(excluding, None) or unsupported(point)

        picked, found = points.covering(values, self.axes, obstacle_of)
        kept = [point for point in picked if not any(map(point.matches, excludes))]
        entry = replace(entry, coverage=Coverage(len(kept), found.num_held, found.num_unsupported))
        return [(point, entry) for point in kept]

    def _entry(self, sweep: SweepFile, own_checks: tuple[str, ...] | None, num_seeds: int) -> SweepEntry:
        named = sweep.checks if own_checks is None else own_checks
        checks = self.checks or (None if named is None else canonical_checks(named))
        return SweepEntry(checks or CHECKS, checks is not None, {}, sweep.tolerances, num_seeds > 1)

    def _pattern(self, selection: Selection, key: str, listed_models: set[str]) -> Values:
        with prefixed(key):
            values = self._canonical(selection)
            known_models = {*listed_models, *self.axes.catalog.names("model")}
            for model in set(values.get("model", ())) - known_models:
                raise unknown("model", model, known_models)
            for name in values.get("input", ()):
                self.axes.input(name)
        if not values and key == "exclude":
            raise UsageError("exclude: an entry with no axis would match every cell.")
        return values
