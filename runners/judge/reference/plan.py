"""What each step trains on, and how. A script's plan is recorded, and any other follows from the cell."""

from pathlib import Path

from runners.base.records import Record
from runners.cell import Cell
from runners.models.batch import Batch
from runners.models.training.transcript import Group
from runners.recipe import Recipe

PLAN_FILE = "plan.json"


class StepPlan(Record):
    batch: Batch
    rate: float  # the highest of any group
    clip: float
    groups: tuple[Group, ...] | None = None  # None: the cell's recipe holds for every parameter
    kept: tuple[float, ...] = ()  # on each rank, the share of the gradient that reached the optimizer
    obstacle: str | None = None  # what the truth cannot follow in the update
    follows_clip: bool = True  # false if that is the clip, which comes before every update
    needs_masters: bool = False  # the masters must be recorded in fp32
    padding_ids: tuple[int, ...] = ()
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...] = ()
    training_doubts: tuple[str, ...] = ()

    @property
    def recipes(self) -> dict[str, Recipe | None] | None:
        """For each parameter that an optimizer holds. None stands for one that the truth has no model of."""
        if self.groups is None:
            return None
        return {name: group.recipe for group in self.groups for name in group.names}


class Plan(Record):
    steps: tuple[StepPlan, ...]
    nan_faults: tuple[str, ...] = ()  # in passes and steps that the script dropped
    unknown_loss: str | None = None  # why matrix cannot say whether the loss is right
    is_loss_unseen: bool = False  # only its value was seen, and no gradient at the logits
    had_noise: bool = False


def first_tokens(batch: Batch, num_ranks: int) -> list[int]:
    """Each rank of a script numbers its own tokens from 0. This gives the number of each one's first."""
    if not batch.is_recorded:
        return []
    found = batch.recorded_microbatches().items()
    return [sum(len(tokens) for (own, _), tokens in found if own < rank) for rank in range(num_ranks)]


def read_plan(cell: Cell, reference: Path, clip: float) -> Plan:
    if (reference / PLAN_FILE).exists():
        return Plan.read(reference / PLAN_FILE)
    batch, numbers = Batch.read(reference / "batch.json"), range(max(1, cell.num_steps))
    return Plan(steps=[StepPlan(batch=batch, rate=cell.recipe.rate(number), clip=clip) for number in numbers])
