"""What looks amiss in a script's step. None of it fails a check, but it explains one that fails."""

from collections.abc import Iterator, Sequence

from runners.backends.script.passes.watch import Pass
from runners.backends.script.steps.stepping import Clipping
from runners.models.batch import IGNORED
from runners.traits import Traits


def forward_doubts(passes: Sequence[Pass], traits: Traits) -> Iterator[str]:
    inputs = [forward.inputs for forward in passes]
    if not traits.rotary_size and any(
        not given.has_positions and not given.is_real[:, 0].all() for given in inputs
    ):
        yield "rows are padded on the left and have no position_ids, so their positions count the padding"


def training_doubts(passes: Sequence[Pass], clipping: Clipping, num_idle_passes: int) -> Iterator[str]:
    after_real = before_real = 0
    for forward in passes:
        is_real = forward.inputs.is_real
        is_labelled = (forward.targets != IGNORED) & ~is_real
        count = int((is_labelled[:, :-1] & is_real[:, 1:]).sum())
        before_real, after_real = before_real + count, after_real + int(is_labelled.sum()) - count
    if after_real:
        yield "positions of padding have a label; set those to -100"
    elif before_real:
        yield "left padding is trained to predict a row's first token; set that token's label to -100"
    if clipping.is_early:
        yield "the script clips between its backward passes"
    if clipping.is_empty:
        yield "the optimizer found no gradient, as when zero_grad comes before its step"
    if num_idle_passes:
        yield "some forward passes had no backward pass"
