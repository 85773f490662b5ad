"""The points that a sweep's axes make: their whole product, or a cover of their pairs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from matrix.config.axes import AxisResolver
from matrix.config.backend.vary import UNSET, BackendRows, row_matches
from matrix.planning.sweep.pairs import Cover, Row, Space, cover
from runners.errors import UsageError
from runners.notes import Note, not_tested

MAX_CELLS = 100_000
Values = Mapping[str, tuple[Any, ...]]


class Point(NamedTuple):
    model: str
    dtype: str
    layout: str
    backend: str
    input: str
    seed: int = 0

    def matches(self, values: Values) -> bool:
        return all(
            any(row_matches(self.backend, name) for name in names)
            if axis == "backend"
            else getattr(self, axis) in names
            for axis, names in values.items()
        )


ObstacleOf = Callable[[Point], str | None]


class Coverage(NamedTuple):
    num_cells: int
    num_pairs: int
    num_unsupported: int

    def note(self, num_left: int) -> Note:
        text = f"{self.num_cells:,} cells cover {self.num_pairs:,} pairs of values, not the whole product"
        if self.num_unsupported:
            text += f"; the other {self.num_unsupported:,} are in no cell that is supported and can be judged"
        if num_left < self.num_cells:
            text += f". Only {num_left:,} of those cells are left in this run, so it lacks some of the pairs"
        return not_tested(f"{text}.")


def refuse_above_limit(num_cells: int) -> None:
    if num_cells > MAX_CELLS:
        raise UsageError(
            f"The sweep has over {MAX_CELLS:,} cells. Split it into several, or use cover: pairs."
        )


def product(values: Values, axes: AxisResolver) -> Iterator[Point]:
    rows = [axes.rows(name) for name in values["backend"]]
    others = math.prod(len(names) for axis, names in values.items() if axis != "backend")
    refuse_above_limit(others * sum(map(len, rows)))
    values = {**values, "backend": tuple(name for file_rows in rows for name in file_rows.names())}
    return map(Point._make, itertools.product(*(values[axis] for axis in Point._fields)))


def covering(values: Values, axes: AxisResolver, obstacle_of: ObstacleOf) -> tuple[list[Point], Cover]:
    """Few points that hold every pair that some supported point has."""
    obstacle_of = functools.cache(obstacle_of)
    plain = {axis: values[axis] for axis in Point._fields}
    refuse_above_limit(math.prod(map(len, plain.values())))
    backends = {name: axes.rows(name) for name in values["backend"]}

    def point(row: Row) -> Point:
        rows = backends[row["backend"]]
        name = rows.name([row[f"{rows.file.name} {axis}"] for axis in rows.labels])
        return Point._make(row[axis] for axis in Point._fields)._replace(backend=name)

    spaces = [
        Space(plain | {"backend": (name,)}, _options(rows), lambda row: obstacle_of(point(row)))
        for name, rows in backends.items()
    ]
    found = cover(spaces)
    rows = [*found.rows, *_for_values_left_out(spaces, found.rows)]
    rows.sort(key=lambda row: [plain[axis].index(row[axis]) for axis in plain])
    return list(map(point, rows)), found


def _options(rows: BackendRows) -> dict[str, list[str]]:
    """Unset comes first, since that is the likeliest to be supported."""
    return {
        f"{rows.file.name} {axis}": sorted(labels, key=lambda label: label != UNSET)
        for axis, labels in rows.labels.items()
    }


def _for_values_left_out(spaces: list[Space], rows: list[Row]) -> list[Row]:
    """A row for each value that no supported cell has, so that the reports say why."""
    shown = {item for row in rows for item in row.items()}
    more = []
    for space in spaces:
        first = {name: values[0] for name, values in space.factors.items()}
        for item in ((name, value) for name, values in space.factors.items() for value in values):
            if item not in shown:
                shown.add(item)
                more.append(first | dict([item]))
    return more
