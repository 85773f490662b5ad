"""The table of checks. The planner, the ranks and the judge know a check only by its line here."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from runners.declared.phases import CONTINUED, DECODE, EVERY_STEP, FIRST_STEP, FORWARD, INITIAL, TRAINED, Kind
from runners.declared.runs import AGAINST, DROPOUT, RELOAD, SAMPLER

# The engine methods that a rank calls to get through each phase, in the order in which it ends them.
_METHODS = {
    INITIAL: ("weights",),
    FORWARD: ("forward",),
    DECODE: ("generate",),
    FIRST_STEP: ("train_step",),
    EVERY_STEP: ("train_step",),
    TRAINED: ("train_step", "weights"),
    CONTINUED: ("train_step", "weights", "save", "load"),
}


@dataclass(frozen=True)
class CheckSpec:
    name: str
    records: Mapping[str, set[Kind]]  # what the ranks must record, by phase
    runs: tuple[str, ...] = ()  # the runs that it needs besides the main one
    optional_runs: tuple[str, ...] = ()  # those that it gets only where the main run shows a need
    needs_layers: bool = False  # the backend must report every layer's output
    needs_replicas: bool = False  # the layout must put something on more than one rank
    compares_all: bool = False  # it judges all that the other checks record, so it is lost with any of them
    is_usual: bool = True  # it runs unless other checks are named

    @property
    def judge_module(self) -> str:
        """Its function `judge` takes the cell's `Evidence`, and returns a `CheckResult`."""
        return f"runners.judge.checks.{self.name}"

    @functools.cached_property
    def methods(self) -> tuple[str, ...]:
        """Those that a backend's class must have."""
        used = (method for phase, methods in _METHODS.items() if phase in self.records for method in methods)
        return tuple(dict.fromkeys(used))

    @property
    def needs_sampler(self) -> bool:
        return SAMPLER in self.runs

    @property
    def trains(self) -> bool:
        return "train_step" in self.methods

    @property
    def judges_training(self) -> bool:
        """Whether it compares a loss, a gradient or an update with the truth."""
        return self.trains and not (self.needs_replicas or self.needs_sampler)

    @property
    def judges_updates(self) -> bool:
        return self.judges_training and TRAINED in self.records

    @property
    def depends_on_rows(self) -> bool:
        """`weights` and `replicas` compare bits, which no row can change."""
        return self.judges_training or self.last_phase == FORWARD

    @property
    def generates(self) -> bool:
        return DECODE in self.records or self.needs_sampler

    @property
    def reloads(self) -> bool:
        """Whether a second set of ranks must load what the first has saved."""
        return RELOAD in self.runs

    @property
    def last_phase(self) -> str:
        """Once the ranks have ended it, the check can be judged even if they die later."""
        return next((phase for phase in reversed(_METHODS) if phase in self.records), "")


IDENTICAL = "identical"
_OF_AN_UPDATE = {Kind.LOSS, Kind.GRAD, Kind.GRAD_NORM, Kind.MASTER}
# In the order of the reports.
_TABLE = (
    CheckSpec("weights", {INITIAL: {Kind.MISMATCH}}),
    CheckSpec("layers", {FORWARD: {Kind.LAYER}}, needs_layers=True),
    CheckSpec("logits", {FORWARD: {Kind.LOGITS, Kind.TOKEN_LOSS}}),
    CheckSpec("loss", {FIRST_STEP: {Kind.TOKEN_LOSS, Kind.LOSS}}),
    # The loss tells a NaN from an overflow.
    CheckSpec("grads", {FIRST_STEP: {Kind.LOSS, Kind.GRAD}}, optional_runs=(DROPOUT,)),
    CheckSpec(
        "replicas",
        {FORWARD: {Kind.LAYER, Kind.LOGITS}, FIRST_STEP: {Kind.GRAD}, TRAINED: {Kind.WEIGHT, Kind.MASTER}},
        needs_replicas=True,
    ),
    CheckSpec("step", {EVERY_STEP: _OF_AN_UPDATE, TRAINED: {Kind.WEIGHT}}),
    CheckSpec(
        "reload",
        {EVERY_STEP: _OF_AN_UPDATE, TRAINED: {Kind.WEIGHT}, CONTINUED: _OF_AN_UPDATE},
        runs=(RELOAD,),
    ),
    CheckSpec("decode", {DECODE: set()}, is_usual=False),
    CheckSpec("sync", {TRAINED: {Kind.WEIGHT}}, runs=(SAMPLER,), is_usual=False),
    CheckSpec(IDENTICAL, {}, runs=(AGAINST,), compares_all=True, is_usual=False),
)
CHECK_SPECS = {spec.name: spec for spec in _TABLE}
if TYPE_CHECKING:
    Check = str
else:
    Check = Literal[tuple(CHECK_SPECS)]  # so that pydantic refuses any other name


@functools.cache
def recorded_by(checks: tuple[str, ...]) -> dict[str, set[Kind]]:
    """What these checks together need of the ranks, by phase."""
    kinds: dict[str, set[Kind]] = {}
    for check in checks:
        for phase, needed in CHECK_SPECS[check].records.items():
            kinds[phase] = kinds.get(phase, set()) | needed
    if FORWARD in kinds and any(CHECK_SPECS[check].compares_all for check in checks):
        kinds[FORWARD].add(Kind.LAYER)  # to name the first module that differs
    return kinds
