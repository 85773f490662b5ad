"""The weights of any `nn.Module` in a script, as plain tensors, DTensors, or the shards of FSDP or ZeRO."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from runners.backends.script.models.fsdp import Shard, find_shards
from runners.backends.script.steps.stepping import Stepper
from runners.observe.pieces import Piece
from runners.parameters import ParameterSet
from runners.trace.records import HeldModel


class ModuleWeights:
    """Most of a `TrainedModel`. A subclass gives the parameters the truth's names."""

    def __init__(self, model: nn.Module, described: ParameterSet) -> None:
        self.model, self.described = model, described

    def named_tensors(self) -> Iterator[tuple[str, Shard]]:
        raise NotImplementedError

    def tensors_of(self, module: nn.Module, *wrappers: nn.Module) -> Iterator[tuple[str, Shard]]:
        """Under the module's own names. A tied one comes once."""
        shards, seen = find_shards([*module.modules(), *wrappers]), set()
        for prefix, owner in module.named_modules():
            held = {name: shard for (of, name), shard in shards.items() if of is owner}
            for name, parameter in owner.named_parameters(recurse=False):
                if name not in held and name != "_flat_param":
                    shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
                    held[name] = Shard(parameter, shape, None, is_split=False)
            for name, shard in held.items():
                key = id(shard if shard.run else shard.parameter)
                if key not in seen:
                    seen.add(key)
                    yield f"{prefix}.{name}".lstrip("."), shard

    @cached_property
    def _shards(self) -> dict[str, Shard]:
        return dict(self.named_tensors())

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that an optimizer updates."""
        return {name: shard.parameter for name, shard in self._shards.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shard.shape for name, shard in self._shards.items()}

    def held(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        shards = self._shards
        stage = 3 if any(shard.is_split for shard in shards.values()) else 0
        return HeldModel(
            trained=[name for name, shard in shards.items() if shard.parameter.requires_grad],
            in_fp32=[name for name, shard in shards.items() if _dtype(shard) == torch.float32],
            autocasts=autocasts,
            zero_stage=stage if stepper.zero_stage is None else stepper.zero_stage,
        )

    def weights(self, stepper: Stepper) -> Iterator[Piece]:
        for name, shard in self._shards.items():
            for piece in shard.own_part(stepper.weight(name, shard.parameter)):
                yield replace(piece, tensor=piece.tensor.to(_dtype(shard)))

    def masters(self, stepper: Stepper) -> Iterator[Piece]:
        for name, shard in self._shards.items():
            if shard.parameter.requires_grad:
                yield from shard.own_part(stepper.master(name, shard.parameter))

    def gradients(self, stepper: Stepper) -> Iterator[Piece]:
        for name, shard in self._shards.items():
            yield from shard.own_part(stepper.gradient(name, shard.parameter))

    def merged(self, stepper: Stepper) -> list[Piece]:
        return []


def _dtype(shard: Shard) -> torch.dtype:
    """The one that the forward pass sees."""
    return shard.dtype or shard.parameter.dtype
