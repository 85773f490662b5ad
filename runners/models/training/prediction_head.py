"""The head for multi-token prediction, under the names that DeepSeek-V3's checkpoints give it.

For each further token it has one block like the model's last, numbered after that one. A block's input is
`eh_proj` of the next token's embedding and the block before's output, each normalised.
"""

import math
from collections.abc import Mapping

from runners.cell import Model
from runners.parameters import Parameter, Role
from runners.traits import Traits

EMBEDDING_NORM, HIDDEN_NORM, PROJECTION, OUTPUT_NORM = "enorm", "hnorm", "eh_proj", "shared_head.norm"


def with_prediction_head(model: Model, depth: int) -> Model:
    traits, described = model.traits, model.traits.parameters
    layers = tuple(range(traits.num_layers, traits.num_layers + depth))
    parameters: dict[str, Parameter] = {}
    buffers: dict[str, Parameter] = {}
    for layer in layers:
        parameters |= _like_last_block(traits, described.parameters, layer) | _around_block(traits, layer)
        buffers |= _like_last_block(traits, described.buffers, layer)
    trained = {name: parameter.but(trains=True) for name, parameter in parameters.items()}
    described = described.but(parameters=described.parameters | trained, buffers=described.buffers | buffers)
    count = traits.num_parameters + sum(math.prod(parameter.shape) for parameter in trained.values())
    return model.but(traits=traits.but(parameters=described, num_parameters=count, prediction_layers=layers))


def head_blocks(traits: Traits) -> list[str]:
    return [traits.anatomy.inside(layer, None) for layer in traits.prediction_layers]


def tapped_in_head(traits: Traits, layer: int) -> list[str]:
    """A block's attention, its MLP and its output's norm."""
    return [traits.anatomy.inside(layer, part) for part in (*traits.anatomy.parts[-1], OUTPUT_NORM)]


def _like_last_block(traits: Traits, tensors: Mapping[str, Parameter], layer: int) -> dict[str, Parameter]:
    last = traits.num_layers - 1

    def moved(name: str) -> str:
        return name.replace(f".{last}.", f".{layer}.", 1)

    return {
        moved(name): tensor.but(
            layer=layer,
            sized_with=tuple(map(moved, tensor.sized_with)),
            stored_as=tensor.stored_as and moved(tensor.stored_as),
            # tp may leave an MLP with experts whole, and `moe_layers` has only the model's own blocks.
            may_stay_whole=tensor.may_stay_whole
            or (last in traits.moe_layers and tensor.role is not Role.ATTENTION),
        )
        for name, tensor in tensors.items()
        if tensor.layer == last
    }


def _around_block(traits: Traits, layer: int) -> dict[str, Parameter]:
    width = traits.hidden_size
    local: dict[str, tuple[tuple[int, ...], Role]] = {
        f"{PROJECTION}.weight": ((width, 2 * width), Role.OTHER)
    }
    local |= {
        f"{norm}.{kind}": ((width,), Role.NORM)
        for norm in (EMBEDDING_NORM, HIDDEN_NORM, OUTPUT_NORM)
        for kind in ("weight", "bias")
        if f"{traits.anatomy.final_norm}.{kind}" in traits.parameters
    }
    return {
        traits.anatomy.inside(layer, name): Parameter(shape=shape, role=role, layer=layer, local_name=name)
        for name, (shape, role) in local.items()
    }
