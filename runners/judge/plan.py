"""What each step trains on, and how. A script's plan is recorded, and any other follows from the cell."""

from pathlib import Path

from runners.cell import Cell
from runners.models.batch import Batch
from runners.models.transcript import Group
from runners.recipe import Recipe
from runners.records import Record

PLAN_FILE = "plan.json"


class StepPlan(Record):
    batch: Batch
    rate: float  # the highest of any group
    clip: float
    groups: tuple[Group, ...] | None = None  # None: the cell's recipe holds for every parameter
    kept: tuple[float, ...] = ()  # on each rank, the share of the gradient that reached the optimizer
    obstacle: str | None = None  # what the truth cannot follow in the update
    needs_masters: bool = False  # the masters must be recorded in fp32
    padding_ids: tuple[int, ...] = ()
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...] = ()
    training_doubts: tuple[str, ...] = ()

    @property
    def recipes(self) -> dict[str, Recipe] | None:
        if self.groups is None:
            return None
        return {name: group.recipe for group in self.groups for name in group.names}


class Plan(Record):
    steps: tuple[StepPlan, ...]


def read_plan(cell: Cell, reference: Path, clip: float) -> tuple[StepPlan, ...]:
    if (reference / PLAN_FILE).exists():
        return Plan.read(reference / PLAN_FILE).steps
    batch = Batch.read(reference / "batch.json")
    return tuple(
        StepPlan(batch=batch, rate=cell.recipe.rate(n), clip=clip) for n in range(max(1, cell.num_steps))
    )
