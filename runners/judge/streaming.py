"""When the reference reads its weights one module at a time. The driver asks too, so this has no torch."""

from runners.cell import Cell

_STREAM_ABOVE = 2 << 30  # bytes of fp64 weights


def streams_reference(cell: Cell) -> bool:
    """A reference that trains needs all its weights at once."""
    return not cell.num_steps and 8 * cell.model.traits.num_parameters > _STREAM_ABOVE
