"""Says what some cells have in common that the others lack, such as "every tp cell of qwen3"."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from reports.grid import cell_name, counted
from runners.result import CellResult

_Trait = tuple[str, str]  # a kind and its value
# Where two traits tell the cells apart equally well, the earlier kind is named.
_KINDS = ("part", "model", "backend", "dtype", "input", "layout", "option", "variant")
_AFTER_THE_NOUN = {
    "model": "of {}",
    "backend": "on {}",
    "input": "with {} input",
    "option": "with {}",
    "variant": "at {}",
}
_ONE_TO_A_CELL = ("model", "backend", "dtype", "input")
_MAX_VALUES, _MAX_TRAITS = 3, 4
_MAX_OPTIONS = 40  # characters of a row's options in a title


class Sharing:
    def __init__(self, results: Sequence[CellResult]) -> None:
        self._having: dict[_Trait, set[str]] = defaultdict(set)
        for result in results:
            for trait in _traits(result):
                self._having[trait].add(result.id)

    def describe(self, cells: Sequence[CellResult], among: Collection[str]) -> str:
        """What the cells share, in words. `among` are the ids of the cells that could be like these."""
        if len(cells) == 1:
            return re.sub(rf"(\+\S{{{_MAX_OPTIONS}}})\S+", r"\1...", cell_name(cells[0]))
        options = dict(self._shared(cells))
        chosen: list[_Trait] = []
        left = {*among, *(cell.id for cell in cells)}
        while options and len(left) > len(cells) and len(chosen) < _MAX_TRAITS:
            # A list of values must rule out more cells than one value does, or it would fit by chance.
            best = min(
                options, key=lambda trait: len(left & options[trait]) * (1.5 if ", " in trait[1] else 1)
            )
            narrowed = left & options.pop(best)
            if len(left) - len(narrowed) >= (len(left) - len(cells)) / 3:
                left = narrowed
                chosen.append(best)
        chosen.sort(key=lambda trait: _KINDS.index(trait[0]))
        before = "".join(f"{value} " for kind, value in chosen if kind not in _AFTER_THE_NOUN)
        after = "".join(
            f" {_AFTER_THE_NOUN[kind].format(value)}" for kind, value in chosen if kind in _AFTER_THE_NOUN
        )
        if len(left) == len(cells):
            return f"every {before}cell{after} ({len(cells)})"
        return f"{len(cells)} of the {counted(len(left), f'{before}cell')}{after}"

    def _shared(self, cells: Sequence[CellResult]) -> Iterator[tuple[_Trait, set[str]]]:
        traits = [trait for cell in cells for trait in _traits(cell)]
        for kind in _KINDS:
            values = list(dict.fromkeys(value for own, value in traits if own == kind))
            for value in values:
                if all(cell.id in self._having[kind, value] for cell in cells):
                    yield (kind, value), self._having[kind, value]
            if kind in _ONE_TO_A_CELL and 1 < len(values) <= min(_MAX_VALUES, len(cells) // 2):
                yield (kind, ", ".join(values)), set().union(*(self._having[kind, value] for value in values))


def _traits(result: CellResult) -> Iterator[_Trait]:
    axes = result.axes
    file, *options = re.split(r"\+(?=[^+=]+=|defaults$)", axes.backend)
    yield from (("model", axes.model), ("backend", file), ("dtype", axes.dtype), ("input", axes.input))
    for word in axes.layout.split("_"):
        yield from (("part", word.rstrip("0123456789")), ("layout", word))
    yield from (("option", option) for option in options)
    yield from (("variant", word) for word in axes.variant.split())
