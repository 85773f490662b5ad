"""Decides whether the reference loads its weights one module at a time.

The driver also calls this, so the module must not import torch.
"""

from runners.cell import Cell

_STREAM_ABOVE = 2 << 30  # bytes of fp64 weights


def streams_reference(cell: Cell) -> bool:
    """Large models are streamed, unless training or an adapter needs all the weights in memory at once."""
    is_plain = not cell.num_steps and not cell.model.adapter
    return is_plain and 8 * cell.model.traits.num_parameters > _STREAM_ABOVE
