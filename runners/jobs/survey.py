"""What a first run of a launch command shows of it, so that a sweep can be written for it."""

import math
from pathlib import Path

from runners.base.records import Record
from runners.layout import Layout

SURVEY_FILE = "survey.json"
KEPT_SIZE = 2  # a split shows its faults on this many ranks


class Checkpoint(Record):
    source: str  # a Hub id, or a folder's absolute path
    revision: str | None = None


class AskedRanks(Record):
    """The sizes that a command names, before any is cut."""

    per_node: int = 1
    nodes: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    replicas: int = 1  # of hybrid sharding
    fixed: int | None = None  # the script's code insists on this many ranks

    @property
    def total(self) -> int:
        return self.fixed or max(self.per_node * self.nodes, self.tp * self.pp * self.cp)

    def fewest(self) -> Layout:
        """The smallest layout that keeps each kind of splitting."""
        sizes = {part: min(getattr(self, part), KEPT_SIZE) for part in ("tp", "pp", "cp")}
        if self.fixed:
            return Layout(**sizes, dp=max(1, self.fixed // math.prod(sizes.values())))
        dp = max(self.total // (self.tp * self.pp * self.cp), self.ep)
        is_hybrid = 1 < self.replicas < dp
        return Layout(**sizes, dp=KEPT_SIZE**2 if is_hybrid else min(dp, KEPT_SIZE))


class Survey(Record):
    """Its first rank writes it anew at each finding, so that it holds however the command ends."""

    asked: AskedRanks = AskedRanks()
    python: Path | None = None  # the command goes on in this interpreter, which is not the rank's
    python_path: str | None = None  # it sets this PYTHONPATH, which has a package that was imported already
    checkpoint: Checkpoint | None = None  # the one that it trains, or else the first that it asked for
    layout: Layout | None = None  # as it ran
    dtype: str | None = None  # torch's name for that of most products
    is_too_large: bool = False  # its step has more tokens than the job allows
    has_fewer_microbatches: bool = False  # than it asked for
    num_passes: int = 0  # in its first step, on a rank
    has_unlabelled_row: bool = False
    imported: tuple[str, ...] = ()  # the top-level packages
