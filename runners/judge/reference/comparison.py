"""Makes a reference: runs the truth and the floor side by side, and measures how far apart they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from runners.cell import Device
from runners.declared.phases import FIRST_STEP, FORWARD, kink_phase
from runners.jobs.reference import ReferenceSpec
from runners.judge.assemble import assemble
from runners.judge.floors.distances import Errors, absolute_errors, activation_errors, parameter_errors
from runners.judge.floors.kinks import Kinks, TrueKinks
from runners.judge.floors.parameter_floors import gradient_sizes
from runners.judge.floors.redraws import NUM_REDRAWS, combine_runs, rounding_anew
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.reference.model import ReferenceModel, Routing
from runners.judge.reference.models.truths import truth_of
from runners.judge.reference.tensors import Reference, floor_key
from runners.models.batch import Batch
from runners.models.checkpoint.source import Source
from runners.models.inputs.long_row import with_long_row
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.observe.sink import Sink
from runners.recipe import NO_CLIP

_ROUTER_KINDS = {Kind.ROUTING, Kind.ROUTER_LOGITS, Kind.ROUTER_SCORES, Kind.GROUP_SCORES}
_MEASURES = {
    Kind.LAYER: activation_errors,
    Kind.LOGITS: activation_errors,
    Kind.TOKEN_LOSS: absolute_errors,
    Kind.ROUTER_LOGITS: absolute_errors,
    Kind.ROUTER_SCORES: absolute_errors,
    Kind.GROUP_SCORES: absolute_errors,
}


class Comparison:
    def __init__(
        self,
        spec: ReferenceSpec,
        source: Source,
        device: Device,
        batch: Batch,
        with_floor: bool = True,
        num_redraws: int = 0,
    ) -> None:
        self.spec = spec
        self.source = source
        self.batch = batch
        self.num_redraws = num_redraws
        builder = truth_of(spec, source, device)
        self.truth = builder.in_fp64()
        self.floor = builder.in_cells_dtype() if with_floor else None
        self.sinks: dict[str, Sink] = {}
        self.reference = Reference()
        self._runs: dict[str, list[Errors]] = {}  # the error of each of the floor's runs, by `floor_key`

    def run(self, follow: Mapping[str, Routing] | None = None, long_row: Batch | None = None) -> Reference:
        """Compute the reference. `follow` gives, for each phase, the routing that the truth must copy."""
        follow = follow or {}
        if self.spec.runs_forward:
            trained_on, self.batch = self.batch, with_long_row(self.batch, long_row)
            self._forward(FORWARD, {Kind.LAYER, Kind.LOGITS}, follow.get(FORWARD, {}))
            self.batch = trained_on
        if self.spec.runs_backward:
            self.reference.clip = self._choose_clip(self._backward(FIRST_STEP, follow.get(FIRST_STEP, {})))
        return self.reference

    def at(
        self, masters: Mapping[str, Tensor], phase: str, routing: Routing, batch: Batch | None = None
    ) -> Reference:
        """The reference for a step that starts from these weights, and may have a batch of its own."""
        self.sinks, self.reference, self.batch = {}, Reference(), batch or self.batch
        self.set_weights(masters)
        self._backward(phase, routing)
        return self.reference

    @contextmanager
    def redrawing(self) -> Iterator[None]:
        """Within it, each floor is measured several times."""
        usual, self.num_redraws = self.num_redraws, NUM_REDRAWS
        yield
        self.num_redraws = usual

    def set_weights(self, masters: Mapping[str, Tensor]) -> None:
        for model in filter(None, (self.truth, self.floor)):
            model.set_weights(masters)

    def score(self, phase: str, routing: Routing) -> Reference:
        """The reference for each labelled token's log-probability alone."""
        self._forward(phase, set(), routing)
        return self.reference

    def _choose_clip(self, norm: float) -> float:
        if self.spec.clip is not None:
            return self.spec.clip or NO_CLIP
        # The threshold is rounded to bf16, so that every engine can represent exactly the same number.
        return torch.tensor(self.spec.clip_fraction * norm).bfloat16().item()

    def _forward(self, phase: str, kinds: set[Kind], routing: Routing) -> None:
        kinds = {Kind.TOKEN_LOSS, *kinds, *_ROUTER_KINDS}
        self.truth.forward(self.batch, exact := Sink(kinds), routing)
        self._keep(phase, exact)
        for floor in self._floor_runs():
            floor.forward(self.batch, rounded := Sink(kinds), self.reference.routing(phase))
            self._compare_activations(phase, rounded)

    def _backward(self, phase: str, routing: Routing) -> float:
        """Returns the norm of the truth's gradient."""
        kinds = {Kind.TOKEN_LOSS, Kind.LOSS, Kind.GRAD_NORM, *_ROUTER_KINDS}
        finder = Kinks() if self.spec.dtype.num_bytes == 4 else TrueKinks()
        if folder := self.spec.objective.recorded_in:
            for model in filter(None, (self.truth, self.floor)):
                model.recorded = RecordedGradient.read(folder, phase)
        norm = self.truth.backward(self.batch, exact := Sink(kinds), routing, finder)
        self._keep(phase, exact)
        gradients = {name: self.truth.gradients.pop(name).cpu() for name in self.source.trained}
        self.sinks[phase].pieces += [(Kind.GRAD, Piece(name, grad)) for name, grad in gradients.items()]
        self.reference.truth[phase] = Recording.of(self.sinks[phase])
        routing = self.reference.routing(phase)
        sides = self._cross_each(finder, phase, gradients) if isinstance(finder, Kinks) else None
        self.reference.rounded_gradients = {}
        for floor in self._floor_runs():
            kinks = finder.blur() if isinstance(finder, TrueKinks) else sides
            floor_norm = floor.backward(self.batch, rounded := Sink(kinds), routing, kinks)
            self._compare_activations(phase, rounded)
            by_token = self.reference.floors[floor_key(phase, Kind.TOKEN_LOSS)].rms
            self.reference.floors[floor_key(phase, Kind.LOSS)] = Errors(rms=by_token * self.truth.loss_gain)
            distance = self._compare_gradients(phase, floor.gradients, gradients)
            self.reference.rounded_gradients = self.reference.rounded_gradients or floor.gradients
            floor.gradients = {}
            # The floor's norm is off for two reasons: its gradients are, and their squares are summed in
            # fp32. The larger error is used, which on large matrices is that of the sum.
            norm_error = Errors(rms=max(distance, abs(floor_norm - norm)) / norm)
            self._note_floor(floor_key(phase, Kind.GRAD_NORM), norm_error)
        return norm

    def _floor_runs(self) -> Iterator[ReferenceModel]:
        """The floor's model as it is, and then rounding in other ways."""
        if not self.floor:
            return
        yield self.floor
        modules = self.floor.tapped_modules()
        for seed in range(self.num_redraws):
            with rounding_anew(modules, self.source.dtype, seed):
                yield self.floor

    def _note_floor(self, key: str, errors: Errors) -> None:
        self._runs[key] = [*(self._runs[key] if key in self.reference.floors else ()), errors]
        self.reference.floors[key] = combine_runs(self._runs[key])

    def _cross_each(self, finder: Kinks, phase: str, gradients: Mapping[str, Tensor]) -> Kinks | None:
        """Keep the effect of crossing each doubtful kink. Returns the sides for the floor to take."""
        routing, sides = self.reference.routing(phase), finder.doubtful_sides()
        for number, (place, passes) in enumerate(sides.items()):
            self.truth.backward(self.batch, Sink({Kind.ROUTING}), routing, Kinks({place: not passes}))
            effects = (
                Piece(name, self.truth.gradients.pop(name).cpu().sub_(grad))
                for name, grad in gradients.items()
            )
            self.sinks[kink_phase(phase, number)] = sink = Sink({Kind.GRAD})
            sink.gradients(effects)
            self.reference.truth[kink_phase(phase, number)] = Recording.of(sink)
        return Kinks(sides) if sides else None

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
        sink.pieces.clear()
        return joined

    def _compare_activations(self, phase: str, rounded: Sink) -> None:
        vision = self.spec.model.traits.vision
        for kind, piece in self._join(rounded).pieces:
            if kind in _MEASURES:
                rows = self.batch.labelled if kind is Kind.TOKEN_LOSS else slice(None)
                if vision and piece.name in vision.tapped_modules:
                    rows = self.batch.where(vision.token)
                errors = _MEASURES[kind](
                    piece.tensor[rows], self.reference.tensor(phase, kind, piece.name)[rows]
                )
                self._note_floor(floor_key(phase, kind, piece.name), errors)

    def _compare_gradients(
        self, phase: str, rounded: Mapping[str, Tensor], truth: Mapping[str, Tensor]
    ) -> float:
        """Returns the L2 of the floor's error over all parameters."""
        norms = {name: gradient.norm().item() for name, gradient in truth.items()}
        squares = 0.0
        for name, size in gradient_sizes(self.spec.model.traits.parameters, norms).items():
            errors = parameter_errors(rounded[name].cpu(), truth[name], size)
            self._note_floor(floor_key(phase, Kind.GRAD, name), errors)
            squares += (errors.rms * size) ** 2
        return squares**0.5
