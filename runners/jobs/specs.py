"""The specs of the jobs: all that each is given."""

from pathlib import Path
from typing import Any, Literal

from runners.base.records import Record
from runners.cell import Backend, Cell, Device, Input, Model, Reload
from runners.declared.commands import VIEW, VIEW_DEPTH
from runners.declared.runs import MAIN, RELOAD, UNBROKEN
from runners.jobs.reference import ReferenceSpec
from runners.parameters import Parameter
from runners.traits import Traits


class BaseJob(Record):
    kind: str  # the worker has a line for each
    folder: Path  # where the job writes


class DescribeJob(BaseJob):
    kind: Literal["describe"] = "describe"
    config: dict[str, Any]
    checkpoint: Path | None
    shrink: bool
    keeps_vocabulary: bool = False
    depth: int | None = None
    trust_remote_code: bool


class Description(Record):
    config: dict[str, Any]
    traits: Traits
    full_size: Traits | None
    tower_of: str | None = None
    with_vision: "Description | None" = None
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


class SilenceJob(BaseJob):
    kind: Literal["silence"] = "silence"
    model: Model
    weights: Path


class CellJob(BaseJob):
    cell: Cell
    device: Device


class ReferenceJob(BaseJob):
    kind: Literal["reference"] = "reference"
    spec: ReferenceSpec
    device: Device
    weights: Path


class RankJob(CellJob):
    kind: Literal["rank"] = "rank"
    weights: Path | None  # None for the ranks that reload, which start from NaN
    batch: Path
    clip: float
    reload: Reload | None = None
    checkpoint: Path  # where the engine saves, or loads from
    shares_gpus: bool = False
    updates: tuple[Path, ...] = ()  # for a sampler: what it gets after it has generated once, in order


class HandoverJob(CellJob):
    kind: Literal["handover"] = "handover"
    weights: Path
    trace: Path
    handovers: tuple[Path, ...]  # a folder for each update


class ScriptJob(CellJob):
    kind: Literal["script"] = "script"
    weights: Path
    shares_gpus: bool = False
    run: str = MAIN
    is_plain: bool = False  # its one process has none of torchrun's variables
    keeps_noise: bool = False  # its dropout stays on, so no truth can judge this run
    redirects_cuda: bool = False  # it calls CUDA by name, and its ranks are on a CPU
    most_tokens: int | None = None  # a survey ends at a step with more of them on a rank

    @property
    def scratch(self) -> Path:
        """Where the script starts. It resumes in the folder in which it saved."""
        assert self.cell.backend.script
        levels = self.cell.backend.script.folder.resolve().parts[1:][-VIEW_DEPTH:]
        return (self.folder.with_name(UNBROKEN) if self.run == RELOAD else self.folder).joinpath(
            VIEW, *levels
        )


class ReplayJob(CellJob):
    kind: Literal["replay"] = "replay"
    weights: Path
    trace: Path


class JudgeJob(CellJob):
    kind: Literal["judge"] = "judge"
    weights: Path
    reference: Path
    traces: dict[str, Path]  # by the name of the run
    dump: Path
    unknown_loss: str | None = None  # why matrix cannot say whether a script's loss is right
    can_lower_clip: bool = False  # in another run
