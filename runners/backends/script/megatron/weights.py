"""The weights of a script's GPTModel, cut into those of Hugging Face's model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from runners.backends.megatron.model.parameter_map import ParameterMap, checkpoint_metadata
from runners.backends.megatron.reading import Held
from runners.backends.script.megatron.origin import Origin
from runners.backends.script.megatron.vocabulary import Vocabulary
from runners.backends.script.steps.stepping import Stepper
from runners.cell import Cell
from runners.models.checkpoint.source import open_source
from runners.models.training.heads import with_other_head
from runners.observe.pieces import Piece
from runners.recipe import CannotFollow
from runners.trace.records import HeldModel


class Chunks(nn.ModuleList):
    """One rank's stages of one model."""

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary


class MegatronTrainedModel:
    def __init__(self, cell: Cell, chunks: Any, origin: Origin, on_any_rank: Callable[[bool], bool]) -> None:
        self._chunks, self._origin, self._on_any_rank = chunks, origin, on_any_rank
        self._resized: dict[str, tuple[int, ...]] = {}
        if on_any_rank(bool(chunks.vocabulary.trains_padding)):
            traits = cell.model.traits
            names = (f"{module}.weight" for module in (traits.anatomy.embedding, traits.anatomy.head))
            shape = chunks.vocabulary.padded_size, traits.hidden_size
            self._resized = {traits.parameters.first_names[name]: shape for name in names}
            cell = cell.but(model=with_other_head(cell.model, self._resized, None))
        self._cell = cell
        self._map = ParameterMap(cell.model.traits, open_source(cell, None))
        for chunk in chunks.children():
            self._map.add(chunk, chunk.sharded_state_dict(metadata=checkpoint_metadata()))

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """One may have several names, as that of the queries, keys and values does."""
        return self._map.holders()

    @property
    def details(self) -> dict[str, str]:
        kernels = (module for name, module in self._chunks.named_modules() if name.endswith("core_attention"))
        return {"layer_spec": "the script's GPTModel", "attention": type(next(kernels, None)).__name__}

    def describe(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        parameters, described = self.parameters, self._cell.model.traits.parameters
        # Any sign of a load counts for all weights on all ranks, so that `weights` fails one left out.
        is_loaded = self._on_any_rank(self._origin.shows_load(self.weights(stepper)))
        if added := next((name for name in parameters if name not in described), None):
            raise CannotFollow(f"a parameter that {self._cell.model.name} does not have, {added}")
        if any("Muon" in type(one).__name__ for one, *_ in stepper.groups(list(parameters.values()))):
            raise CannotFollow("Muon on Megatron's weights, which fuse matrices that the truth keeps apart")
        return HeldModel(
            trained=[name for name, parameter in parameters.items() if parameter.requires_grad],
            in_fp32=[name for name, parameter in parameters.items() if parameter.dtype == torch.float32],
            autocasts=autocasts,
            zero_stage=stepper.zero_stage or 0,
            changed_shapes=self._resized,
            drawn=tuple(self._resized if is_loaded else described.parameters | described.buffers),
        )

    def weights(self, stepper: Stepper) -> Iterator[Piece]:
        return self._map.pieces(_reader(stepper.weight), with_buffers=True)

    def masters(self, stepper: Stepper) -> Iterator[Piece]:
        read = _reader(stepper.master)
        return self._map.pieces(lambda parameter: read(parameter) if parameter.requires_grad else None)

    def gradients(self, stepper: Stepper) -> Iterator[Piece]:
        return self._map.pieces(_reader(stepper.gradient))

    def merged(self, stepper: Stepper) -> list[Piece]:
        return []


def _reader(pieces: Callable[[str, Any], Iterator[Piece]]) -> Callable[[Any], Held]:
    """Megatron's parameters are plain tensors, so a stepper gives at most one piece of each."""
    return lambda parameter: next(((piece.tensor, piece.held) for piece in pieces("", parameter)), None)
