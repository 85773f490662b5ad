"""The specs of the jobs that make up a cell, and what they hand back."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from runners.base.records import Record
from runners.cell import Backend, Cell, Device, Input, Model, Reload
from runners.parameters import Parameter
from runners.result import CheckResult, DtypeCost
from runners.traits import Traits


class BaseJob(Record):
    folder: Path  # where the job writes


class DescribeJob(BaseJob):
    kind: Literal["describe"] = "describe"
    config: dict[str, Any]
    checkpoint: Path | None
    shrink: bool
    depth: int | None = None
    trust_remote_code: bool


class Description(Record):
    config: dict[str, Any]
    traits: Traits
    full_size: Traits | None
    tower_of: str | None = None
    whole_depth: int | None = None
    obstacle: str | None = None

    @classmethod
    def of_untestable(cls, config: dict[str, Any], reason: str) -> "Description":
        return cls(
            config=config, traits=Traits.blank(str(config.get("model_type"))), full_size=None, obstacle=reason
        )


class InputJob(BaseJob):
    """Measures the batch. Fails if the model cannot be tested on these prompts."""

    kind: Literal["input"] = "input"
    input: Input
    model: Model
    seed: int


class AdapterJob(BaseJob):
    kind: Literal["adapter"] = "adapter"
    model: Model


class AdapterParameters(Record):
    parameters: dict[str, Parameter]


class InspectJob(BaseJob):
    kind: Literal["inspect"] = "inspect"
    backend: Backend


class CudaJob(BaseJob):
    """Fails if torch cannot use the machine's GPUs."""

    kind: Literal["cuda"] = "cuda"


class MiniatureJob(BaseJob):
    kind: Literal["miniature"] = "miniature"
    model: Model
    seed: int


class RestateJob(BaseJob):
    kind: Literal["restate"] = "restate"
    model: Model


class CellJob(BaseJob):
    cell: Cell
    device: Device


class ReferenceJob(CellJob):
    kind: Literal["reference"] = "reference"
    weights: Path


class RankJob(CellJob):
    kind: Literal["rank"] = "rank"
    weights: Path | None  # None for the ranks that reload, which start from NaN
    batch: Path
    clip: float
    reload: Reload | None = None
    checkpoint: Path  # where the engine saves, or loads from
    shares_gpus: bool = False
    update: Path | None = None  # for a sampler: the checkpoint that it gets after it has generated once


class HandoverJob(CellJob):
    kind: Literal["handover"] = "handover"
    weights: Path
    ranks: Path
    handover: Path


class SyncFolders(Record):
    handover: Path
    sampler: Path
    rescored: Path


class ScriptJob(CellJob):
    kind: Literal["script"] = "script"
    weights: Path
    shares_gpus: bool = False


def progress_file(folder: Path, rank: int) -> Path:
    """It says in a few words how far a script has come, in case it hangs."""
    return folder / f"progress{rank}.txt"


class ReplayJob(CellJob):
    kind: Literal["replay"] = "replay"
    weights: Path
    ranks: Path


class Replayed(Record):
    cell: Cell  # as the script really ran it, with the checks that can be judged
    results: tuple[CheckResult, ...]  # of the others
    notes: tuple[str, ...] = ()


class RankReport(Record):
    engine: dict[str, str]
    called: tuple[str, ...]
    notes: tuple[str, ...]
    objections: dict[str, str]
    doubts: tuple[str, ...] = ()  # why what was loaded may be another model
    unread_options: dict[str, str] = {}  # the error for each, if no other rank read it
    fusions: dict[str, bool] = {}  # for each that was turned on, whether its kernel ran on this rank
    tf32: bool


class TwinFolders(Record):
    ranks: Path
    reloaded: Path
    sync: SyncFolders
    reload: Reload | None


class JudgeJob(CellJob):
    kind: Literal["judge"] = "judge"
    weights: Path
    reference: Path
    ranks: Path
    reloaded: Path
    reload: Reload | None
    dump: Path
    sync: SyncFolders | None = None
    twin: TwinFolders | None = None
    can_lower_clip: bool = False  # in another run


class StrongerRun(Record):
    """What `step` needs, where it would have passed a fault."""

    rate_factor: float
    decay_factor: float
    clip_factor: float
    levels_rates: bool
    steps: int
    missed: str  # that fault


class Verdicts(Record):
    checks: tuple[CheckResult, ...]
    dtype_cost: DtypeCost | None
    notes: tuple[str, ...]
    num_positions: int | None = None
    num_trained_positions: int | None = None
    without_dropout: bool = False
    has_nan_forward: bool = False  # a forward pass was not finite, and no overflow came before it
    stronger_run: StrongerRun | None = None


class Clip(Record):
    """The gradient clipping threshold, which the reference chooses for itself and the ranks."""

    threshold: float


class FloorSettings(Record):
    tf32: bool


Job = Annotated[
    DescribeJob
    | InputJob
    | AdapterJob
    | InspectJob
    | CudaJob
    | MiniatureJob
    | RestateJob
    | ReferenceJob
    | RankJob
    | HandoverJob
    | ScriptJob
    | ReplayJob
    | JudgeJob,
    Field(discriminator="kind"),
]
