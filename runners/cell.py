"""One point of the matrix, resolved down to plain values."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from runners.check_specs import CHECK_SPECS, recorded_by
from runners.layout import Layout
from runners.options_file import OptionsFile
from runners.phases import CONTINUED, EVERY_STEP, FIRST_STEP, TRAINED, Kind
from runners.recipe import BalancingLoss, LossMean, Objective
from runners.recipe import Recipe as Recipe  # users import it from here
from runners.records import Record, digest
from runners.result import Axes
from runners.script import Script
from runners.serving import Serve
from runners.traits import Traits

ALL_CHECKS = tuple(CHECK_SPECS)
CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if spec.is_usual)
TRAINING_CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if spec.trains)
if TYPE_CHECKING:
    Check = str
else:
    Check = Literal[ALL_CHECKS]  # so that pydantic refuses any other name
Device = Literal["cpu", "cuda"]


class Adapter(Record):
    config: dict[str, Any]  # peft's
    file: Path | None = None  # its weights; if there are none, they are drawn from the cell's seed


class Model(Record):
    name: str
    config: dict[str, Any]  # Hugging Face's; a miniature's is already shrunk
    traits: Traits
    miniature: bool
    folder: Path | None = None  # the checkpoint's folder; a miniature reads only remote code from it
    full_size: Traits | None = None  # the traits of the model before it was shrunk to a miniature
    trust_remote_code: bool = False
    tower_of: str | None = None  # the multimodal type, if this is its text tower
    obstacle: str | None = None  # why none of its cells can run
    adapter: Adapter | None = None  # `traits` then lists its parameters too


class Dtype(Record):
    name: str
    torch_name: str
    num_bytes: int
    loss_scale: PositiveFloat = 1.0


class Message(Record):
    role: str
    content: str


Prompt = str | tuple[Message, ...]


class Input(Record):
    name: str
    rows: Literal["full", "padded", "packed"] = "padded"
    side: Literal["left", "right", "both"] = "right"
    batch_size: PositiveInt | None = None
    length: PositiveInt | None = None
    microbatches: PositiveInt | None = None  # on each data-parallel rank
    prompts: tuple[Prompt, ...] = ()  # if empty, the tokens are random

    @property
    def needs_mask(self) -> bool:
        """Whether attention needs more than a causal mask. Padding on the right reaches no real token."""
        return self.rows == "packed" or (self.rows == "padded" and self.side != "right")


class Workaround(Record):
    """A change that avoids a known fault. With it, the cell must pass."""

    options: dict[str, Any] = {}
    loss_scale: PositiveFloat | None = None
    input: dict[str, Any] = {}
    after_build: tuple[str, ...] = ()


WayRound = Workaround  # the former name, kept for users' code that imports it


class KnownFault(Record):
    """An engine's confirmed bug. Every condition that is given must hold."""

    reason: str
    checks: tuple[Check, ...]
    max_error: PositiveFloat
    versions: dict[str, str] = {}  # package: specifier
    without: tuple[str, ...] = ()  # packages that the ranks cannot import
    devices: tuple[Device, ...] = ()
    dtypes: tuple[str, ...] = ()
    layout: tuple[str, ...] = ()  # parts such as `pp` or `pp2`; `!zero` is a part that is absent
    reload_layout: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    options: dict[str, Any] = {}  # dotted path: value; null matches an option that is not set
    config: dict[str, Any] = {}  # the same, for the model's Hugging Face config
    workaround: Workaround | None = Field(None, validation_alias=AliasChoices("workaround", "way_round"))


class Patches(Record):
    before_build: tuple[str, ...] = ()
    after_build: tuple[str, ...] = ()


class Declarations(Record):
    """What a backend's class says of itself."""

    spec: str | None
    methods: tuple[str, ...]
    layout_parts: tuple[str, ...]
    reports_layers: bool
    restores_optimizer: bool


class Backend(Record):
    name: str
    target: str
    spec: str | None = None  # the import path of its BackendSpec
    declared: Declarations | None = None  # read from the class if the backend file names no spec
    packages: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    accumulate_in_fp32: bool = False
    loss_mean: LossMean | None = None  # None: what the options imply, or else `tokens`
    balancing_loss: BalancingLoss | None = None  # None: the engine's own definition
    objective: str | None = None  # the import path of a loss other than the cross entropy
    lora: dict[str, Any] | None = None
    frozen: tuple[str, ...] = ()
    autocast: bool = False
    script: Script | None = None
    serve: Serve | None = None
    url: str | None = None  # of a server that is already running
    server_timeout: PositiveFloat = 300.0  # seconds, to start and for each answer
    sampler: str | None = None  # the name of the backend that gets this one's trained weights
    options: dict[str, Any] = {}
    options_file: OptionsFile | None = None
    patches: Patches = Patches()
    must_call: tuple[str, ...] = ()
    build: str | None = None
    export: str | None = None
    taps: dict[str, str] = {}
    checkpoint: Path | None = None
    python: Path | None = None
    env: dict[str, str] = {}
    known_faults: tuple[KnownFault, ...] = ()
    plugin_paths: tuple[Path, ...] = ()

    @property
    def hooks(self) -> tuple[str, ...]:
        """The user's functions and taps that some rank must use, or the cell did not test what it claims."""
        return (*self.must_call, *self.patches.after_build, *filter(None, [self.build]), *self.taps)


class Limits(Record):
    """The largest error that passes, in multiples of the floor."""

    rms: PositiveFloat
    position: PositiveFloat
    parameter: PositiveFloat
    scale: PositiveFloat
    norm: PositiveFloat
    regret: PositiveFloat


class Tolerance(Record):
    atol: NonNegativeFloat = 0.0
    rtol: NonNegativeFloat = 0.0


class Reload(Record):
    layout: Layout
    restores_optimizer: bool


class Cell(Record):
    model: Model
    dtype: Dtype
    layout: Layout
    backend: Backend
    input: Input
    checks: tuple[Check, ...]
    seed: int
    steps: int
    recipe: Recipe
    limits: Limits
    objective: Objective = Objective()
    tolerances: dict[Check, Tolerance] = {}
    unsupported: dict[Check, str] = {}  # check: reason
    expected_failures: dict[Check, str] = {}  # check: reason
    reloads: tuple[Reload, ...] = ()  # candidates in order of preference; only one of them runs
    new_tokens: int = 128
    sampler: Backend | None = None
    variant: str = ""
    dump: bool = False
    trust_pickles: bool = False

    @property
    def axes(self) -> Axes:
        return Axes(
            model=self.model.name,
            dtype=self.dtype.name,
            layout=self.layout.name,
            backend=self.backend.name,
            input=self.input.name,
            variant=self.variant,
        )

    @property
    def id(self) -> str:
        return cell_id(self.axes)

    @property
    def autocasts(self) -> bool:
        return self.backend.autocast and self.dtype.num_bytes < 4

    @property
    def sampler_cell(self) -> "Cell":
        """What the sampler of `sync` runs, on one rank."""
        assert self.sampler
        return self.but(
            backend=self.sampler, sampler=None, layout=Layout(), checks=("decode",), unsupported={}
        )

    @property
    def runnable(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check not in self.unsupported)

    def wants(self, *checks: Check) -> bool:
        return any(check in self.runnable for check in checks)

    @property
    def recorded(self) -> dict[str, set[Kind]]:
        """What the ranks must record for the checks that run, by phase."""
        return recorded_by(self.runnable)

    @property
    def saves_and_reloads(self) -> bool:
        return CONTINUED in self.recorded

    @property
    def num_steps(self) -> int:
        """The optimizer steps that the checks need."""
        if self.recorded.keys() & {EVERY_STEP, TRAINED, CONTINUED}:
            return self.steps
        return int(FIRST_STEP in self.recorded)


def cell_id(axes: Axes) -> str:
    """A safe folder name. Names that had to be changed get a hash, so that two never share an id."""
    names = [name for name in vars(axes).values() if name]
    safe = [re.sub(r"[^a-z0-9_.]+", "_", name.lower())[-40:].strip("._") for name in names]
    return "-".join(safe if safe == names else [*safe, digest(names)[:6]])
