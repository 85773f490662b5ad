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
    most_right, fewest_wrong = -1, len(modules)  # of the modules that are left as they are
    while fewest_wrong - most_right > 1:
        # A fault is usually in every layer, so the first module and the bare model are tried first.
        num_kept = 1 if fewest_wrong == len(modules) > 1 > most_right else (most_right + fewest_wrong) // 2
        model = cell.model.but(silenced=tuple(modules[num_kept:]))
        status = (
            measure(cell.but(model=model, checks=("decode",)), f"first_{num_kept}").results["decode"].status
        )
        if status not in (Status.PASS, Status.FAIL):
            return measured
        most_right, fewest_wrong = (
            (num_kept, fewest_wrong) if status is Status.PASS else (most_right, num_kept)
        )
    if fewest_wrong:
        where, how = modules[fewest_wrong - 1], "it is right with this and all later modules at zero"
    else:
        where, how = f"{anatomy.embedding} or {anatomy.head}", "it is wrong with all blocks at zero too"
    measured.results["decode"] = result.but(where=where, reason=f"{how}; at {result.where}, {result.reason}")
    return measured
