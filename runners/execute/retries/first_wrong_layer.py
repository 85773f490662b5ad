"""Finds where a server's model first goes wrong, though a server shows nothing but log-probabilities.

With the weights of all later modules at zero, those add nothing, so a few more runs bisect the model.
"""

from collections.abc import Callable

from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.execute.measurement import Measurement
from runners.result import Cause, Status


def with_first_wrong_layer(
    cell: Cell, measured: Measurement, measure: Callable[[Cell, str], Measurement]
) -> Measurement:
    """`measure` also takes a name for the run."""
    result, traits = measured.results.get("decode"), cell.model.traits
    is_open = result and result.status is Status.FAIL and result.cause is Cause.UNEXPLAINED
    if not (result and is_open and spec_of(cell.backend).hides_layers(cell)) or cell.model.adapter:
        return measured
    anatomy = traits.anatomy
    modules = [anatomy.inside(layer, part) for layer, block in enumerate(anatomy.parts) for part in block]
    # Of the modules that are left as they are. All of them must fail again, or it was chance.
    most_right, fewest_wrong = -1, len(modules) + 1
    while fewest_wrong - most_right > 1:
        # A fault is usually in every layer, so the search doubles its way up from the first module.
        num_kept = min(max(1, 2 * most_right), len(modules))
        if fewest_wrong <= len(modules):
            num_kept = (most_right + fewest_wrong) // 2
        cut = cell.but(model=cell.model.but(silenced=tuple(modules[num_kept:])), checks=("decode",))
        status = measure(cut, f"first_{num_kept}").results["decode"].status
        if status is Status.PASS and num_kept < len(modules):
            most_right = num_kept
        elif status is Status.FAIL:
            fewest_wrong = num_kept
        else:
            return measured
    if fewest_wrong:
        where, how = modules[fewest_wrong - 1], "it is right with this and all later modules at zero"
    else:
        where, how = f"{anatomy.embedding} or {anatomy.head}", "it is wrong with all blocks at zero too"
    measured.results["decode"] = result.but(where=where, reason=f"{how}; at {result.where}, {result.reason}")
    return measured
