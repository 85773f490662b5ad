"""How a model is split over ranks, and the name of that split."""

import re

from runners.base.records import Record
from runners.errors import UsageError, unknown

# In the order of a canonical name.
PARTS = ("tp", "pp", "vp", "dp", "ep", "cp", "sp", "zero")
NEEDS = {"vp": "pp", "sp": "tp", "ep": "dp"}
_SIZES = ("tp", "pp", "vp", "dp", "ep", "cp")  # the parts that are off at 1; the others are off at 0
_NEAR_MISSES = ("single", "sp", "zero1", *(f"{part}2" for part in _SIZES))


class Layout(Record):
    tp: int = 1
    pp: int = 1
    vp: int = 1
    dp: int = 1
    ep: int = 1
    cp: int = 1
    sp: bool = False
    zero: int = 0

    @property
    def splits_weights(self) -> bool:
        return self.tp * self.pp * self.ep > 1 or self.zero == 3

    @property
    def num_ranks(self) -> int:
        return self.tp * self.pp * self.dp * self.cp

    @property
    def parts(self) -> tuple[str, ...]:
        """The kinds of parallelism that are switched on."""
        return tuple(part for part in PARTS if getattr(self, part) > (1 if part in _SIZES else 0))

    @property
    def words(self) -> tuple[str, ...]:
        return tuple("sp" if part == "sp" else f"{part}{getattr(self, part)}" for part in self.parts)

    @property
    def name(self) -> str:
        return "_".join(self.words) or "single"

    def checked(self, typed_name: str) -> "Layout":
        if problem := _problem(self):
            raise UsageError(f"Layout {typed_name!r}: {problem}.")
        return self


def parse_layout(name: str) -> Layout:
    text = name.strip().lower()
    if text == "single":
        return Layout()
    sizes: dict[str, int] = {}
    for word in text.split("_"):
        match = re.fullmatch(r"(tp|pp|vp|dp|ep|cp|zero)([0-9]{1,6})|sp", word)
        if not match:
            raise unknown("layout part", word, _NEAR_MISSES, "Parts take any size and are joined by '_'.")
        part = match[1] or "sp"
        if part in sizes:
            raise UsageError(f"Layout {name!r} gives {part} twice. Keep one.")
        sizes[part] = int(match[2] or 1)
    return Layout.model_validate(sizes).checked(name)


def _problem(layout: Layout) -> str | None:
    if min(getattr(layout, part) for part in _SIZES) < 1:
        return "sizes start at 1"
    for part, needed in NEEDS.items():
        if part in layout.parts and needed not in layout.parts:
            return f"{part} needs {needed}, as in {needed}2_{layout.name}"
    if layout.zero not in range(4):
        return "the ZeRO stages are zero1, zero2 and zero3"
    if layout.zero and layout.dp * layout.cp == 1:
        return f"zero needs dp, as in dp2_{layout.name}"
    if layout.dp % layout.ep:
        return f"ep is taken out of dp, so {layout.ep} must divide {layout.dp}"
    return None
