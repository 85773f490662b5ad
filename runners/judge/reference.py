"""The job that computes the truth and measures the floor beside it, step by step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from runners.cell import Cell, Device
from runners.jobs import NO_CLIP, Clip, FloorSettings, ReferenceJob
from runners.judge.assemble import assemble
from runners.judge.distances import (
    Errors,
    absolute_errors,
    activation_errors,
    parameter_errors,
    parameter_size,
)
from runners.judge.model import ReferenceModel, Routing
from runners.launch.cuda import require_cuda, uses_tf32
from runners.models.batch import Batch
from runners.models.inputs import make_batch
from runners.models.source import Source
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.phases import FORWARD, TRAINED, phase_file, step_phase
from runners.records import Record

_ROUTER_KINDS = {Kind.ROUTING, Kind.ROUTER_LOGITS}
_MEASURES = {
    Kind.LAYER: activation_errors,
    Kind.LOGITS: activation_errors,
    Kind.TOKEN_LOSS: absolute_errors,
    Kind.ROUTER_LOGITS: absolute_errors,
}


class Floors(Record):
    errors: dict[str, Errors]  # by `floor_key`


def floor_key(phase: str, kind: Kind, name: str = "") -> str:
    return f"{phase}/{kind}/{name}"


@dataclass
class Reference:
    truth: dict[str, Recording] = field(default_factory=dict)  # by phase
    floors: dict[str, Errors] = field(default_factory=dict)
    clip: float = NO_CLIP

    @classmethod
    def open(cls, folder: Path) -> "Reference":
        phases = [path.name.split(".")[0] for path in folder.glob("*.safetensors")]
        return cls(
            truth={phase: Recording.open(folder, phase) for phase in phases},
            floors=Floors.read(folder / "floors.json").errors,
            clip=Clip.read(folder / "clip.json").threshold,
        )

    def tensor(self, phase: str, kind: Kind, name: str = "") -> Tensor:
        ((_, piece),) = self.truth[phase].pieces(kind, name)
        return piece.tensor

    def routing(self, phase: str) -> Routing:
        return {
            name: self.tensor(phase, Kind.ROUTING, name) for name in self.truth[phase].names(Kind.ROUTING)
        }


def run(job: ReferenceJob) -> None:
    if job.device == "cuda":
        require_cuda()
    batch = make_batch(job.cell.input, job.cell.model, job.cell.seed)
    batch.write(job.folder / "batch.json")
    comparison = Comparison(job.cell, open_source(job.cell, job.weights), job.device, batch)
    reference = comparison.run()
    for phase, sink in comparison.sinks.items():
        sink.save(phase_file(job.folder, phase, 0))
    Floors(errors=reference.floors).write(job.folder / "floors.json")
    Clip(threshold=reference.clip).write(job.folder / "clip.json")
    FloorSettings(tf32=uses_tf32(job.device)).write(job.folder / "settings.json")


def open_source(cell: Cell, folder: Path) -> Source:
    return Source(folder, cell.model.traits.parameters, getattr(torch, cell.dtype.torch_name))


class Comparison:
    """Runs the truth and the floor side by side, so that no step's gradients need to be stored."""

    def __init__(
        self, cell: Cell, source: Source, device: Device, batch: Batch, with_floor: bool = True
    ) -> None:
        self.cell, self.source, self.batch = cell, source, batch
        self.truth = ReferenceModel(cell, source, torch.device(device), exact=True)
        self.floor = ReferenceModel(cell, source, torch.device(device), exact=False) if with_floor else None
        self.sinks: dict[str, Sink] = {}
        self.reference = Reference()

    def run(self, follow: Mapping[str, Routing] | None = None, clip: float | None = None) -> Reference:
        """Compute the reference. `follow` gives, for each phase, the routing that the truth must copy.

        Without `clip`, the clipping threshold is the recipe's fraction of the first gradient norm.
        """
        follow = follow or {}
        if FORWARD in self.cell.recorded or self.cell.num_steps:
            self._forward(follow.get(FORWARD, {}))
        for step in range(self.cell.num_steps):
            clip = self._step(step, follow.get(step_phase(step), {}), clip)
        if TRAINED in self.cell.recorded:
            self._compare_parameters(TRAINED, Kind.UPDATE, keep=True)
        return self.reference

    def _forward(self, routing: Routing) -> None:
        exact, rounded = (Sink({Kind.LAYER, Kind.LOGITS, *_ROUTER_KINDS}) for _ in range(2))
        self.truth.forward(self.batch, exact, routing)
        self._keep(FORWARD, exact)
        if self.floor:
            self.floor.forward(self.batch, rounded, self.reference.routing(FORWARD))
            self._compare_activations(FORWARD, rounded)

    def _step(self, step: int, routing: Routing, clip: float | None) -> float:
        phase = step_phase(step)
        exact, rounded = (
            Sink({Kind.TOKEN_LOSS, Kind.LOSS, Kind.GRAD_NORM, *_ROUTER_KINDS}) for _ in range(2)
        )
        norm = self.truth.backward(self.batch, exact, routing)
        self._keep(phase, exact)
        # The threshold is rounded to bf16, so that every engine can represent exactly the same number.
        clip = self.reference.clip = (
            clip or torch.tensor(self.cell.recipe.clip_fraction * norm).bfloat16().item()
        )
        floor_norm = (
            self.floor.backward(self.batch, rounded, self.reference.routing(phase)) if self.floor else 0
        )
        distance = self._compare_parameters(phase, Kind.GRAD, keep=step == 0)
        self.truth.update(clip, norm)
        if self.floor:
            self._compare_activations(phase, rounded)
            # The floor's norm is off for two reasons: its gradients are, and their squares are summed in
            # fp32. The larger error is used, which on large matrices is that of the sum.
            norm_error = Errors(typical=max(distance, abs(floor_norm - norm)) / norm)
            self.reference.floors[floor_key(phase, Kind.GRAD_NORM)] = norm_error
            self.floor.update(clip, floor_norm)
        return clip

    def _keep(self, phase: str, sink: Sink) -> None:
        self.sinks[phase] = self._join(sink)
        self.reference.truth[phase] = Recording.of(self.sinks[phase])

    def _join(self, sink: Sink) -> Sink:
        """Merge the microbatches' pieces into one piece per tensor, in order of first appearance."""
        recording, joined = Recording.of(sink), Sink(set(Kind))
        for kind, name in dict.fromkeys((kind, piece.name) for kind, piece in sink.pieces):
            pieces = recording.pieces(kind, name)
            first = pieces[0][1]
            shape = (
                first.tensor.shape if first.tokens is None else (self.batch.num_tokens, first.tensor.shape[1])
            )
            joined.pieces.append((kind, Piece(name, assemble(pieces, shape).values)))
        return joined

    def _compare_activations(self, phase: str, rounded: Sink) -> None:
        for kind, piece in self._join(rounded).pieces:
            if kind in _MEASURES:
                rows = self.batch.labelled if kind is Kind.TOKEN_LOSS else slice(None)
                errors = _MEASURES[kind](
                    piece.tensor[rows], self.reference.tensor(phase, kind, piece.name)[rows]
                )
                self.reference.floors[floor_key(phase, kind, piece.name)] = errors

    def _compare_parameters(self, phase: str, kind: Kind, keep: bool) -> float:
        """Returns the L2 of the floor's error over all parameters."""

        def read(model: ReferenceModel, name: str) -> Tensor:
            if kind is Kind.GRAD:
                return model.masters[name].grad.to("cpu", torch.float64)
            return model.masters[name].to("cpu", torch.float64) - self.source.read(name)

        sink, squares = self.sinks.setdefault(phase, Sink(set(Kind))), 0.0
        for name in self.source.shapes:
            truth = read(self.truth, name)
            if keep:
                sink.extend(kind, [Piece(name, truth)])
            if self.floor:
                peers = self.cell.model.traits.parameters[name].sized_with
                size = parameter_size(truth, (read(self.truth, peer) for peer in peers))
                errors = parameter_errors(read(self.floor, name), truth, size)
                squares += (errors.typical * size) ** 2
                if keep:
                    self.reference.floors[floor_key(phase, kind, name)] = errors
        self.reference.truth[phase] = Recording.of(sink)
        return squares**0.5
