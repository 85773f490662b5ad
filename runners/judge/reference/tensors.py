"""A reference as the checks read it."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from runners.base.records import Record
from runners.declared.phases import kink_phase
from runners.jobs.outputs import SUMMARY, ReferenceSummary
from runners.judge.floors.distances import Errors
from runners.judge.reference.model import Routing
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.recipe import NO_CLIP

FLOORS = "floors.json"


class Floors(Record):
    errors: dict[str, Errors]  # by `floor_key`


def floor_key(phase: str, kind: Kind, name: str = "") -> str:
    return f"{phase}/{kind}/{name}"


@dataclass
class Reference:
    """The truth's tensors, and the floor of each."""

    truth: dict[str, Recording] = field(default_factory=dict)  # by phase
    floors: dict[str, Errors] = field(default_factory=dict)
    clip: float = NO_CLIP
    rounded_gradients: Mapping[str, Tensor] = field(default_factory=dict)  # the floor's, which are not saved

    @classmethod
    def open(cls, folder: Path) -> "Reference":
        phases = [path.name.split(".")[0] for path in folder.glob("*.safetensors")]
        return cls(
            truth={phase: Recording.open(folder, phase) for phase in phases},
            floors=Floors.read(folder / FLOORS).errors,
            clip=ReferenceSummary.read(folder / SUMMARY).clip,
        )

    def tensor(self, phase: str, kind: Kind, name: str = "") -> Tensor:
        ((_, piece),) = self.truth[phase].pieces(kind, name)
        return piece.tensor

    def gradients(self, phase: str) -> dict[str, Tensor]:
        return {name: self.tensor(phase, Kind.GRAD, name) for name in self.truth[phase].names(Kind.GRAD)}

    def gradient_floors(self, phase: str) -> dict[str, Errors]:
        names = self.truth[phase].names(Kind.GRAD)
        return {name: self.floors[floor_key(phase, Kind.GRAD, name)] for name in names}

    def kink_effects(self, phase: str) -> list[dict[str, Tensor]]:
        """What the true gradient gains if a value that lies on a kink is taken to be on its other side."""
        phases = (kink_phase(phase, number) for number in itertools.count())
        return [self.gradients(kink) for kink in itertools.takewhile(self.truth.__contains__, phases)]

    def routing(self, phase: str) -> Routing:
        return {
            name: self.tensor(phase, Kind.ROUTING, name) for name in self.truth[phase].names(Kind.ROUTING)
        }
