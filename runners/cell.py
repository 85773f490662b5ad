"""One point of the matrix, resolved down to plain values."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from runners.base.records import Record, digest

# Users import the names with `as` from here.
from runners.declared.backend import Backend as Backend
from runners.declared.backend import Declarations as Declarations
from runners.declared.backend import Device as Device
from runners.declared.backend import ExpectedFailure as ExpectedFailure
from runners.declared.backend import KnownFault as KnownFault
from runners.declared.backend import Patches as Patches
from runners.declared.backend import Workaround as Workaround
from runners.declared.check_specs import CHECK_SPECS, recorded_by
from runners.declared.check_specs import Check as Check
from runners.declared.phases import CONTINUED, EVERY_STEP, FIRST_STEP, TRAINED, Kind
from runners.declared.prompts import BatchSize, Origin
from runners.declared.prompts import Message as Message
from runners.declared.prompts import Prompt as Prompt
from runners.generation import Sampling
from runners.layout import Layout
from runners.obstacles import Unjudged
from runners.parameters import Role
from runners.recipe import Objective
from runners.recipe import Recipe as Recipe
from runners.result import Axes
from runners.traits import Traits

ALL_CHECKS = tuple(CHECK_SPECS)
CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if spec.is_usual)
TRAINING_CHECKS = tuple(name for name, spec in CHECK_SPECS.items() if spec.trains)
USUAL_MICROBATCHES = 4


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
    keeps_vocabulary: bool = False  # it is a miniature, with the real tokenizer
    trust_remote_code: bool = False
    tower_of: str | None = None  # the multimodal type, if this is its text tower
    with_vision: "Model | None" = None  # the whole of it, if its family is known. No cell's model has one
    whole_depth: int | None = None  # the number of its blocks, if `depth` has left some out
    has_wrapped_names: bool = False  # its stored tensors are named as under torch.compile or DDP
    remarks: tuple[str, ...] = ()  # on how its checkpoint was read
    obstacle: str | None = None  # why none of its cells can run
    # The `quantization_config` of its stored weights. `config` and `traits` are of the dequantized model.
    quantization: dict[str, Any] | None = None
    adapter: Adapter | None = None  # `traits` then lists its parameters too
    is_own: bool = False  # a script builds it, so its `traits` are blank until that has run on one rank
    pickled: Path | None = None  # the model as it was built there
    silenced: tuple[str, ...] = ()  # the modules whose weights are set to zero

    @property
    def base(self) -> "Model":
        """The model without its adapter."""
        described = self.traits.parameters
        own = {name: one for name, one in described.parameters.items() if one.role is not Role.ADAPTER}
        return self.but(adapter=None, traits=self.traits.but(parameters=described.but(parameters=own)))


class Dtype(Record):
    name: str
    torch_name: str
    num_bytes: int
    loss_scale: PositiveFloat = 1.0
    fp8_products: bool = False  # in the blocks' linear layers. All else is in `torch_name`

    @property
    def precision(self) -> str:
        """The section of `limits.yaml` that it goes by."""
        return "fp8" if self.fp8_products else "fp32" if self.num_bytes == 4 else "half"


class Input(Record):
    name: str
    rows: Literal["full", "padded", "packed"] = "padded"
    side: Literal["left", "right", "both"] = "right"
    batch_size: PositiveInt | None = None
    length: PositiveInt | None = None
    long_row: PositiveInt | None = None  # the length of one more row of random tokens, in the forward pass
    microbatches: PositiveInt | None = None  # on each data-parallel rank
    prompts: tuple[Prompt, ...] = ()  # if empty, the tokens are random
    pictures: bool = False  # some rows have them
    # Planning finds these out.
    origin: Origin | None = None
    size: BatchSize | None = None

    @property
    def needs_mask(self) -> bool:
        """Whether attention needs more than a causal mask. Padding on the right reaches no real token."""
        return self.rows == "packed" or (self.rows == "padded" and self.side != "right")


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


class Computation(Record):
    """What is computed, whichever backend computes it. A cell and its reference both have these."""

    model: Model
    dtype: Dtype
    layout: Layout
    input: Input
    seed: int
    objective: Objective = Objective()


class Cell(Computation):
    backend: Backend
    checks: tuple[Check, ...]
    steps: int
    recipe: Recipe
    limits: Limits
    tolerances: dict[Check, Tolerance] = {}
    unsupported: dict[Check, str] = {}  # check: reason
    unjudged: dict[Check, str] = {}  # the same
    expected_failures: dict[Check, ExpectedFailure] = {}
    reloads: tuple[Reload, ...] = ()  # candidates in order of preference; only one of them runs
    new_tokens: int = 128
    sampling: Sampling = Sampling()
    sampler: Backend | None = None
    sampler_layout: Layout = Layout()
    updates: int = 1  # of the sampler's weights, one after each of the last steps
    twin: "Cell | None" = None  # the same cell on the backend that `identical` holds this one against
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
        """What the sampler of `sync` runs."""
        assert self.sampler
        model = self.model if self.backend.sends == "adapter" else self.model.base
        cell = self.but(model=model, backend=self.sampler, sampler=None, layout=self.sampler_layout)
        return cell.but(checks=("decode",), unsupported={}, unjudged={})

    @property
    def scorer_cell(self) -> "Cell":
        """What the trainer runs to score the sampler's tokens: a forward pass from the trained weights."""
        return self.but(
            checks=("logits",), unsupported={}, backend=self.backend.but(checkpoint=None, export=None)
        )

    @property
    def obstacles(self) -> dict[Check, str]:
        """Why each check that does not run cannot, with the reason's kind."""
        return self.unsupported | {check: Unjudged(reason) for check, reason in self.unjudged.items()}

    def with_obstacles(self, more: Mapping[Check, str]) -> "Cell":
        reasons = self.obstacles | dict(more)
        unjudged = {check: str(why) for check, why in reasons.items() if isinstance(why, Unjudged)}
        unsupported = {check: str(why) for check, why in reasons.items() if check not in unjudged}
        return self.but(unsupported=unsupported, unjudged=unjudged)

    @property
    def runnable(self) -> tuple[Check, ...]:
        left_out = self.unsupported.keys() | self.unjudged.keys()
        return tuple(check for check in self.checks if check not in left_out)

    def without(self, checks: Collection[Check]) -> "Cell":
        return self.but(checks=tuple(check for check in self.checks if check not in checks))

    def checks_that_need(self, run: str) -> tuple[Check, ...]:
        return tuple(check for check in self.runnable if run in CHECK_SPECS[check].runs)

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
    def needs_update(self) -> bool:
        return not self.recorded.keys().isdisjoint({EVERY_STEP, TRAINED, CONTINUED})

    @property
    def num_steps(self) -> int:
        """The optimizer steps that the checks need."""
        return self.steps if self.needs_update else int(FIRST_STEP in self.recorded)


def cell_id(axes: Axes) -> str:
    """A safe folder name. Names that had to be changed get a hash, so that two never share an id."""
    names = {axis: name for axis, name in vars(axes).items() if name}
    typed, safe = list(names.values()), [_safe(axis, name) for axis, name in names.items()]
    return "-".join(safe if safe == typed else [*safe, digest(typed)[:6]])


def _safe(axis: str, name: str) -> str:
    # A path says most at its end, and a row of `vary` at its start.
    is_row = axis == "backend" and re.search(r"\+.+=", name)
    return re.sub(r"[^a-z0-9_.]+", "_", name.lower())[slice(90) if is_row else slice(-40, None)].strip("._")
