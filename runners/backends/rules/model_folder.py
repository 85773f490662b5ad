"""What a backend needs of a model that it reads from a folder, as scripts and servers do."""

from collections.abc import Iterator

from runners.cell import Cell
from runners.obstacles import Unjudged

_NUM_BYTES = 256


def tokenizer_obstacles(cell: Cell) -> Iterator[str]:
    """Why the cell has no folder to give as `{model}`."""
    if cell.model.miniature and cell.model.traits.vocab_size < _NUM_BYTES:
        yield Unjudged(f"a miniature's byte tokenizer needs a vocabulary of {_NUM_BYTES} or more")
