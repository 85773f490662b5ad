"""The sizes beyond which a job streams, spills to disk or works in parts. The estimates use them too.

With MATRIX_STREAM=1 a miniature is beyond all of them, so that a quick run tests those paths.
"""

import os
from dataclasses import dataclass

from runners.cell import Cell, Computation

_HELD_TOKENS = 512  # more would save little, and their activations stay in memory


@dataclass(frozen=True)
class Footprint:
    held_model_bytes: int = 2 << 30  # of fp64 weights; a larger reference loads one block at a time
    kept_bytes: int = 1 << 29  # of a job's recorded tensors; the rest go to disk
    idle_bytes: int = 2 << 30  # of freed tensors, whose memory or files wait to be used again
    least_spilled_bytes: int = 1 << 20
    elements_at_once: int = 1 << 18  # in the judge's arithmetic
    whole_attention_length: int = 2048
    scores_at_once: int = 1 << 24
    logits_at_once: int = 1 << 26
    streamed_tokens: int = 2048  # in one pass, which reads all weights twice and adds to all gradients


TINY = Footprint(0, 0, 1 << 20, 1 << 15, 1 << 12, 8, 1 << 13, 1 << 13, 0)
FOOTPRINT = TINY if os.environ.get("MATRIX_STREAM") == "1" else Footprint()


def is_large(cell: Computation) -> bool:
    return 8 * cell.model.traits.num_parameters > FOOTPRINT.held_model_bytes


def tokens_in_a_pass(cell: Computation) -> int:
    """How many a reference should take at once, since each pass makes and adds a gradient of every weight."""
    return FOOTPRINT.streamed_tokens if is_large(cell) else _HELD_TOKENS


def makes_update(cell: Cell) -> bool:
    """`loss` and `grads` need none, and an optimizer's state would double what a large model takes."""
    return not is_large(cell) or cell.needs_update or bool(cell.backend.must_call)
