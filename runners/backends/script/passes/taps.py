"""Taps a script's modules, whose outputs may be DTensors, or one rank's part of the positions."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runners.models.hf.calls import main_output
from runners.models.hf.taps import tap_hf_modules
from runners.observe.sink import Sink
from runners.observe.taps import Emit, Taps
from runners.traits import Traits


def tap_by_token(taps: Taps, modules: Mapping[str, nn.Module], traits: Traits) -> None:
    parameters = (parameter for module in modules.values() for parameter in module.parameters(recurse=False))
    meshes = [parameter.device_mesh for parameter in parameters if isinstance(parameter, DTensor)]

    def emitter(name: str) -> Emit:
        def emit(sink: Sink, output: Any, tokens: Tensor) -> None:
            values = main_output(output)
            if isinstance(values, DTensor):
                is_by_position = any(place.is_shard(1) for place in values.placements)
                values = values.to_local() if is_by_position else values.full_tensor()
            if meshes and values.ndim == 3 and values.shape[1] < tokens.shape[1]:
                # Sequence parallelism. That of tp is the last dimension of any mesh that has it.
                mesh = max(meshes, key=lambda mesh: mesh.ndim)
                tokens = tokens.chunk(mesh.size(-1), dim=1)[mesh.get_local_rank(mesh.ndim - 1)]
            sink.layer(name, values.reshape(*tokens.shape, -1), tokens)

        return emit

    tap_hf_modules(taps, modules, traits, emitter)
