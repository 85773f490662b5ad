"""Picks few rows that together hold every supported pair of values.

Support is known only for a whole row. Given such a rule, allpairspy leaves pairs out without saying so, and
covertable asks about most of the product and returns several times the rows.
"""

import functools
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]  # factor: value
Factors = Mapping[str, Sequence[Hashable]]
Pair = frozenset[tuple[str, Any]]
_PASSES = 2  # over a row's factors, to make it hold more pairs


@dataclass(frozen=True)
class Space:
    """The rows of one backend file. Its options exist in no other space."""

    axes: Factors
    options: Factors
    obstacle_of: Callable[[Row], str | None]

    @functools.cached_property
    def factors(self) -> Factors:
        return {**self.axes, **self.options}

    @functools.cached_property
    def possible_bases(self) -> list[Row]:
        """The points of the axes, with each option at its first value, less those that no option helps."""
        options = {name: values[0] for name, values in self.options.items()}
        can_be_lifted: dict[str | None, bool] = {None: True}
        bases = []
        for values in itertools.product(*self.axes.values()):
            row = dict(zip(self.axes, values, strict=True)) | options
            obstacle = self.obstacle_of(row)
            if obstacle not in can_be_lifted:
                can_be_lifted[obstacle] = bool(self.nearest_supported_row(row, {}, set()))
            if can_be_lifted[obstacle]:
                bases.append(row)
        return bases

    def nearest_supported_row(self, start: Row, fixed: Row, obstacles: set[str]) -> Row | None:
        """Breadth-first search over the options that are not `fixed`. Each obstacle is expanded once."""
        queue = [start]
        for row in queue:
            obstacle = self.obstacle_of(row)
            if not obstacle:
                return row
            if obstacle not in obstacles:
                obstacles.add(obstacle)
                free = (name for name in self.options if name not in fixed)
                queue += [row | {name: value} for name in free for value in self.options[name]]
        return None

    def pairs(self) -> Iterator[Pair]:
        # The widest pairs of factors set the number of rows, and the others fit in beside them.
        both = itertools.combinations(self.factors.items(), 2)
        for (one, ones), (other, others) in sorted(both, key=lambda two: -len(two[0][1]) * len(two[1][1])):
            yield from (frozenset([(one, a), (other, b)]) for a, b in itertools.product(ones, others))


@dataclass(frozen=True)
class Cover:
    rows: list[Row]
    num_held: int
    num_unsupported: int


def cover(spaces: Sequence[Space]) -> Cover:
    homes: dict[Pair, list[Space]] = {}
    for space in spaces:
        for pair in space.pairs():
            homes.setdefault(pair, []).append(space)
    left = set(homes)
    rows = []
    for pair in homes:
        if pair not in left:
            continue
        # Each pair has its own draws, so that an edit to the sweep does not shift those of the others.
        rng = random.Random(str(sorted(pair)))
        for space in _shuffled(homes[pair], rng):
            if row := _supported_row(space, dict(pair), rng):
                row = _improved(space, row, pair, left, rng)
                rows.append(row)
                left -= set(map(frozenset, itertools.combinations(row.items(), 2)))
                break
    return Cover(rows, len(homes) - len(left), len(left))


def _shuffled(values: Iterable[Any], rng: random.Random) -> list[Any]:
    return sorted(values, key=lambda _: rng.random())  # `shuffle` may change between Python's releases


def _supported_row(space: Space, fixed: Row, rng: random.Random) -> Row | None:
    bases = space.possible_bases
    for name in fixed.keys() & space.axes.keys():
        bases = [base for base in bases if base[name] == fixed[name]]
    start = int(rng.random() * len(bases))
    obstacles: set[str] = set()
    found = (
        space.nearest_supported_row(base | fixed, fixed, obstacles) for base in bases[start:] + bases[:start]
    )
    return next(filter(None, found), None)


def _improved(space: Space, row: Row, kept: Pair, left: set[Pair], rng: random.Random) -> Row:
    """The row, changed to hold more of the pairs `left`. Ties are drawn, so that rows differ more."""

    def gain(name: str, value: Any) -> int:
        return sum(frozenset([(name, value), other]) in left for other in row.items() if other[0] != name)

    free = [name for name in space.factors if name not in dict(kept)]
    for name in (name for _ in range(_PASSES) for name in _shuffled(free, rng)):
        ranked = sorted(_shuffled(space.factors[name], rng), key=functools.partial(gain, name), reverse=True)
        row = row | {name: next(value for value in ranked if not space.obstacle_of(row | {name: value}))}
    return row
