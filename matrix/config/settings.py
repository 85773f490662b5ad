"""The schema of the command line and of a sweep file."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from runners.base.records import Record
from runners.base.schema import Names, as_list
from runners.cell import Check, Tolerance

AXES = ("model", "dtype", "layout", "backend", "input")
Seeds = Annotated[tuple[NonNegativeInt, ...] | None, BeforeValidator(as_list)]


class Selection(Record):
    """Values for some of the axes."""

    model: Names = None
    dtype: Names = None
    layout: Names = None
    backend: Names = None
    input: Names = None
    seed: Seeds = None

    def given(self) -> dict[str, tuple[str, ...]]:
        return {axis: names for axis in AXES if (names := getattr(self, axis)) is not None}


class Inclusion(Selection):
    checks: Names = None  # in place of the sweep's own


class Expectation(Selection):
    check: Names
    reason: str
    max_error: PositiveFloat | None = None  # it is required; planning says so, with what to write
    covers_nan: bool = False


class SweepFile(Record):
    description: str | None = None
    models: Names = None
    dtypes: Names = None
    layouts: Names = None
    backends: Names = None
    inputs: Names = None
    seeds: Seeds = None
    cover: Literal["all", "pairs"] | None = None
    checks: Names = None
    sweeps: Names = None  # other sweeps, whose cells are added to this one
    exclude: Annotated[tuple[Selection, ...] | None, BeforeValidator(as_list)] = None
    include: Annotated[tuple[Inclusion, ...] | None, BeforeValidator(as_list)] = None
    expect: Annotated[tuple[Expectation, ...] | None, BeforeValidator(as_list)] = None
    tolerances: dict[Check, Tolerance] = {}

    @property
    def axes(self) -> Selection:
        return Selection(**{axis: getattr(self, f"{axis}s") for axis in AXES}, seed=self.seeds)


class SweepChoice(SweepFile):
    name: Names = None


class Settings(Record):
    sweep: SweepChoice
    axis: Selection
    checks: Names
    miniature: bool
    depth: PositiveInt | None
    against: str | None
    pip: Names
    without: Names
    known_faults: bool
    checkpoint: Path | None
    device: Literal["auto", "cpu", "cuda"]
    out: Path | None
    seed: NonNegativeInt
    jobs: PositiveInt | None
    timeout: PositiveFloat | None
    steps: PositiveInt
    lr: PositiveFloat | None
    new_tokens: PositiveInt
    temperature: Annotated[float, Field(ge=0.01, le=100)]  # servers take a lower one for greedy sampling
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: PositiveInt | None
    updates: PositiveInt
    batch_size: PositiveInt | None
    length: PositiveInt | None
    column: Names
    microbatches: PositiveInt | None
    reload_layout: str | None
    limits: dict[Literal["half", "fp8", "fp32"], dict[str, PositiveFloat]]
    tolerances: dict[Check, Tolerance]
    dry_run: bool
    resume: bool
    watch: bool
    fail_fast: bool
    require_all: bool
    baseline: Path | None
    dump: bool
    trust_remote_code: bool
    trust_pickles: bool
    shards: PositiveInt
    shard: NonNegativeInt | None
    min_ranks: PositiveInt
    max_ranks: PositiveInt | None
    max_cpu_ranks: PositiveInt
    ranks_per_gpu: PositiveInt | None
    cache_gib: NonNegativeFloat

    @property
    def names_cells(self) -> bool:
        return bool(self.sweep.model_fields_set or self.axis.given())
