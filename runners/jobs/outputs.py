"""What jobs hand back to the driver. None of it needs torch."""

import json
import time
from pathlib import Path

from runners.base.records import Record
from runners.cell import Cell
from runners.errors import UsageError, summarize
from runners.notes import Note
from runners.result import CheckResult, DtypeCost

# The files that a job writes in its folder.
BATCH, SUMMARY, REPLAYED, VERDICTS = "batch.json", "summary.json", "replayed.json", "verdicts.json"
OWN_MODEL, OWN_TRAITS = "model.pickle", "traits.json"
OWN_DESCRIPTION = (
    "description.json"  # in their place, for a model that has one of Hugging Face's as its truth
)


class ReferenceSummary(Record):
    clip: float  # the threshold that the reference chose for itself and the ranks
    tf32: bool  # whether the floor used TF32


class Interpreted(Record):
    """What a rank ran in Triton's interpreter."""

    kernels: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()  # the functions of libdevice that NumPy computed


class RankReport(Record):
    """A rank writes it last, so its absence means that the rank died."""

    engine: dict[str, str]
    called: tuple[str, ...]  # the user's hooks that ran
    notes: tuple[Note, ...]
    objections: dict[str, str] = {}  # for each place where the loaded model is another, the reason
    doubts: tuple[str, ...] = ()  # why what was loaded may be another model
    unread_options: dict[str, str] = {}  # the error for each, if no other rank read it
    fusions: dict[str, bool] = {}  # for each that was turned on, whether its kernel ran on this rank
    interpreted: Interpreted = Interpreted()
    tf32: bool


def report_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.json"


def read_reports(folder: Path, num_ranks: int) -> list[RankReport]:
    return [RankReport.read(report_file(folder, rank)) for rank in range(num_ranks)]


def progress_file(folder: Path, rank: int) -> Path:
    """It says in a few words how far a script has come, in case it hangs."""
    return folder / f"progress{rank}.txt"


def obstacle_in(folder: Path) -> str:
    """What stopped a script's one rank. The driver cannot read a whole trace, which needs torch."""
    return json.loads((folder / "trace0.json").read_bytes())["obstacle"]


class Replayed(Record):
    cell: Cell  # as the script really ran it, with the checks that can be judged
    results: tuple[CheckResult, ...]  # of the other checks
    weights: Path | None = None  # a checkpoint of its first weights, if it drew some of them itself
    unknown_loss: str | None = None  # why matrix cannot say whether the script's loss is right
    notes: tuple[Note, ...] = ()


class StrongerRun(Record):
    """What another run of `step` needs, where this one would have passed a fault."""

    rate_factor: float
    decay_factor: float
    clip_factor: float
    levels_rates: bool
    steps: int
    missed: str  # that fault


class Verdicts(Record):
    checks: tuple[CheckResult, ...] = ()
    dtype_cost: DtypeCost | None = None
    notes: tuple[Note, ...] = ()
    num_positions: int | None = None
    num_trained_positions: int | None = None
    without_dropout: bool = False
    has_nan_forward: bool = False  # a forward pass was not finite, and no overflow came before it
    stronger_run: StrongerRun | None = None


class CannotJudge(BaseException):
    """Ends a job whose checks are then `unjudged`. It is no `Exception`, which a library might handle."""


class Crash(Record):
    time: float
    message: str
    is_usage_error: bool
    is_unjudged: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        is_unjudged = isinstance(error, CannotJudge)
        return cls(
            time=time.time(),
            message=str(error) if is_unjudged else summarize(error),
            is_usage_error=isinstance(error, UsageError),
            is_unjudged=is_unjudged,
        )


def crash_file(spec: Path, rank: int) -> Path:
    return spec.with_suffix(f".crash{rank}.json")


def done_file(spec: Path, rank: int) -> Path:
    return spec.with_suffix(f".done{rank}")
