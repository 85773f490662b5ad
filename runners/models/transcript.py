"""What one rank of a script says that it did, so that the truth can do the same afterwards."""

from pathlib import Path
from typing import Any

from runners.adaptation import adapted, named_by, with_parameters
from runners.cell import Adapter, Cell
from runners.models.adapters import describe_adapter
from runners.models.batch import Row
from runners.parameters import Role
from runners.recipe import Recipe
from runners.records import Record


class HeldModel(Record):
    """How the script holds the model."""

    adapter: dict[str, Any] | None  # peft's config
    adapter_shapes: dict[str, tuple[int, ...]]
    trained: tuple[str, ...]
    in_fp32: tuple[str, ...]
    autocasts: bool
    zero_stage: int
    loss_scale: float

    def applied_to(self, cell: Cell) -> Cell:
        """What the script freezes is its own declaration, unless the backend file has one."""
        known = cell.model.traits.parameters.parameters
        parameters = {name: each for name, each in known.items() if each.role is not Role.ADAPTER}
        for name, shape in self.adapter_shapes.items():
            parameters[name] = known.get(name) or describe_adapter(cell.model, name, shape)
        cell = with_parameters(cell, parameters)
        trained = set(self.trained)
        if cell.backend.frozen:
            expected = trained if self.adapter else set(parameters)
            trained = expected - named_by(cell.backend.frozen, cell.model.traits.parameters)
        cell = adapted(cell, trained, set(self.in_fp32))
        return cell.but(
            model=cell.model.but(adapter=Adapter(config=self.adapter) if self.adapter else None),
            backend=cell.backend.but(autocast=self.autocasts),
            dtype=cell.dtype.but(loss_scale=self.loss_scale),
        )


class Group(Record):
    """Parameters that an optimizer treats alike. The recipe's `lr` is the rate of this one step."""

    names: tuple[str, ...]
    recipe: Recipe


class RecordedStep(Record):
    rows: tuple[Row, ...]
    # What may explain a failure of any check, and of one that trains.
    forward_doubts: tuple[str, ...]
    training_doubts: tuple[str, ...]
    needs_masters: bool  # its optimizer would round small updates of a 16-bit weight away
    has_logits: bool
    balancing_coefficient: float
    loss_obstacle: str | None  # what the truth cannot follow in the loss
    groups: tuple[Group, ...]
    clip: float | None  # the threshold that the script asked for
    kept: float | None  # the share of the gradient that reached the optimizer, if that was seen
    obstacle: str | None  # what the truth cannot follow in the update


class Transcript(Record):
    model: HeldModel | None = None
    steps: tuple[RecordedStep, ...] = ()
    padding_ids: tuple[int, ...] = ()  # the tokens that a script is likely to pad with
    obstacle: str | None = None  # what the truth cannot follow at all


def transcript_file(folder: Path, rank: int) -> Path:
    return folder / f"transcript{rank}.json"
