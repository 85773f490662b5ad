"""The linear layers that compute in fp8 under `dtype=fp8`. Imports no torch."""

from runners.parameters import ParameterSet, Role

TILE = 16  # a GPU's fp8 product takes only multiples of it
_IN_A_BLOCK = (Role.ATTENTION, Role.MLP)


def fp8_matrices(parameters: ParameterSet) -> list[str]:
    """The names of their weights. Routers, stacked experts, adapters and the head stay in bf16."""
    return [
        name
        for name, parameter in parameters.parameters.items()
        if parameter.role in _IN_A_BLOCK
        and name.endswith(".weight")
        and len(parameter.shape) == 2
        and not any(size % TILE for size in parameter.shape)
    ]
