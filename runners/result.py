"""What became of a cell: the stored format that every report is made from."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from runners.base.records import Record
from runners.notes import NoteKind

FORMAT_VERSION = 1
SHARED_GPU = "cuda-shared"  # the device of a cell whose ranks shared a GPU, so that NCCL did not run


class Status(StrEnum):
    """The outcomes of a check, from the worst to the least notable."""

    FAIL = "fail"
    ERROR = "error"
    TIMEOUT = "timeout"
    MISSING = "missing"
    UNJUDGED = "unjudged"  # the stack does it, or the user named it, and matrix cannot judge it
    XPASS = "xpass"
    XFAIL = "xfail"
    PASS = "pass"
    SKIP = "skip"
    UNSUPPORTED = "unsupported"

    @property
    def measured(self) -> bool:
        return self in _MEASURED

    def fails_run(self, require_all: bool = False) -> bool:
        return self not in _HARMLESS and (require_all or self is not Status.SKIP)


SEVERITY = {status: rank for rank, status in enumerate(Status)}  # the worst is 0
_MEASURED = frozenset({Status.PASS, Status.FAIL, Status.XFAIL, Status.XPASS})
_HARMLESS = frozenset({Status.PASS, Status.XFAIL, Status.UNSUPPORTED})


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=SEVERITY.__getitem__)


class Cause(StrEnum):
    """Why a check did not pass, where the code that runs next must know. `reason` has it in words."""

    NO_FLOOR = "no_floor"  # Hugging Face's own model overflows in the cell's dtype
    NOISY_FLOOR = "noisy_floor"  # the floor is so high that zeros would pass
    SMALL_UPDATE = "small_update"  # the same of an update, which a larger learning rate would mend
    CONTRADICTED = "contradicted"  # the ranks ran in another dtype or layout than the cell names
    UNEXPLAINED = "unexplained"  # generated tokens are wrong, in a way that no usual mistake explains
    FORWARD_DIFFERS = "forward_differs"  # the difference is already there in the forward pass


class Axes(Record):
    """A cell's place in the matrix."""

    model: str
    dtype: str
    layout: str
    backend: str
    input: str
    variant: str = ""  # the other settings that a multirun varies, such as "seed=1"


class Series(Record):
    """Measured values beside what they are compared with, for plots."""

    labels: tuple[str, ...]
    values: tuple[float, ...]
    reference: tuple[float, ...]

    def rounded(self, digits: int) -> "Series":
        return self.but(values=_rounded(self.values, digits), reference=_rounded(self.reference, digits))


def _rounded(values: Iterable[float], digits: int) -> tuple[float, ...]:
    return tuple(float(f"{value:.{digits}g}") for value in values)


class Mismatch(Record):
    """Statistics of the differences between two log-probabilities of each sampled token."""

    mean_abs: float
    max_abs: float
    mean_exp_abs: float
    kl: float  # the mean of exp(d) - 1 - d, where d is the scorer's less the sampler's
    other_experts: float | None = None  # the share of the routers' choices in which the two differ


class CheckResult(Record):
    """One check's verdict on one cell. `ratio` is `error` over `floor`, and passes up to `limit`."""

    check: str
    status: Status
    ratio: float | None = None
    limit: float | None = None
    error: float | None = None
    floor: float | None = None
    max_abs: float | None = None
    mean_abs: float | None = None
    where: str = ""
    reason: str = ""
    # The parts of `reason` that do not say what went wrong: how far off, on which rank, what to try next.
    asides: tuple[str, ...] = ()
    cause: Cause | None = None
    foreseen: str = ""  # the known fault or expectation that the check met, or should have
    faults: tuple[str, ...] = ()  # each known fault by itself, where `foreseen` names several
    # The largest error among the comparisons that failed. A known fault excuses it up to its `max_error`.
    largest_error: float | None = None
    has_nan: bool = False  # a comparison failed on values that are NaN or infinite
    ratios: dict[str, float] = {}  # the largest ratio under each limit, by the limit's name
    # Of a near miss that several runs of the floor cleared. `ratios` are against the first run too.
    first_ratio: float | None = None
    series: dict[str, Series] = {}
    mismatches: dict[str, Mismatch] = {}  # the sampler's, by what it is compared with

    @property
    def symptom(self) -> str:
        """The reason without its asides. Checks that fail alike have the same, but for the numbers."""
        symptom = self.reason
        for aside in self.asides:
            symptom = symptom.replace(aside, "", 1)
        return symptom.strip("; ")

    def with_aside(self, aside: str) -> "CheckResult":
        return self.but(reason=self.reason + aside, asides=(*self.asides, aside))


class DtypeCost(Record):
    """The error of Hugging Face's own logits in the cell's dtype, compared with the truth."""

    max_abs: float
    mean_abs: float


class CellResult(Record):
    """The verdicts of one cell, with how it ran. It is stored as `result.json`."""

    format_version: int = FORMAT_VERSION
    id: str
    axes: Axes
    checks: tuple[CheckResult, ...]
    miniature: bool = False
    device: str = ""
    device_name: str = ""
    tf32: bool | None = None  # whether fp32 products used TF32, in the ranks and the floor alike
    num_positions: int | None = None  # of the longest document that was judged
    num_trained_positions: int | None = None  # the same, of those that it trained on
    without_dropout: bool = False  # the model or the script asked for dropout, and it was turned off
    seconds: float = 0.0
    rerun: str = ""
    arguments: tuple[str, ...] = ()  # those of `rerun`, after `python -m matrix`
    notes: tuple[str, ...] = ()
    note_kinds: tuple[NoteKind, ...] | None = None  # one for each note; None in older results
    run_id: str = ""  # a result left by an earlier run in the same folder does not count
    versions: dict[str, str] = {}
    engine: dict[str, str] = {}  # the layer spec and attention kernel that ran
    dtype_cost: DtypeCost | None = None
    log_tail: str = ""
    # The resolved cell is stored as plain data, so that old results can still be read after `Cell` changes.
    cell: dict[str, Any] = {}
    stamp: str = ""  # a digest of all that the verdict depends on, except for what dependencies.json lists
    code: dict[str, str] = {}  # file: digest, for loaded code that no version number covers

    @property
    def status(self) -> Status:
        return worst({check.status for check in self.checks})


def unmeasured(
    checks: Iterable[str], status: Status, reason: str, asides: tuple[str, ...] = ()
) -> list[CheckResult]:
    return [CheckResult(check=check, status=status, reason=reason, asides=asides) for check in checks]
