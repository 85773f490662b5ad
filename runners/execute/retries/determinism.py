"""Runs `identical` again with deterministic kernels, where a GPU's noise could explain a difference.

On CUDA, attention's backward pass and the sums over experts may add in any order, so a stack can differ from
itself. The first run keeps the usual kernels, because the other checks are there to judge those.
"""

from collections.abc import Callable
from dataclasses import replace

from runners.cell import Cell, Device
from runners.declared.check_specs import IDENTICAL
from runners.execute.measurement import Measurement
from runners.result import Cause, CheckResult, Status

_PATCH = "runners.launch.gpu.cuda.use_deterministic_kernels"
_VARIABLES = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "FLASH_ATTENTION_DETERMINISTIC": "1",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
}
_HOW = "with deterministic kernels on both sides"


def without_noise(
    cell: Cell, device: Device, first: Measurement, measure: Callable[[Cell], Measurement]
) -> Measurement:
    """Only a `fail` of `identical` is replaced."""
    differing = first.results.get(IDENTICAL)
    if device != "cuda" or not differing or not _may_be_noise(cell, differing):
        return first
    assert cell.twin
    again = measure(_deterministic(cell).but(twin=_deterministic(cell.twin))).results[IDENTICAL]
    notes = first.notes
    if again.status is Status.PASS:
        result = again.but(reason=f"{_HOW}; with the usual ones, {differing.reason}")
        notes += (f"On {cell.backend.in_notes}, `identical` held only {_HOW}.",)
    elif again.status is Status.FAIL:
        result = again.but(reason=f"{again.reason}; {_HOW}")
    else:
        reason = f"it may be a GPU's noise ({differing.reason}), and a run {_HOW} gave no verdict"
        result = differing.but(status=Status.UNJUDGED, reason=f"{reason}: {again.reason}")
    return replace(first, results=first.results | {IDENTICAL: result}, notes=notes)


def _may_be_noise(cell: Cell, result: CheckResult) -> bool:
    assert cell.twin
    ours, theirs = cell.backend, cell.twin.backend
    # A backend is held against itself to ask whether it is deterministic as it stands.
    if result.status is not Status.FAIL or (ours.name, ours.pip) == (theirs.name, theirs.pip):
        return False
    return bool(cell.model.traits.moe_layers) or result.cause is not Cause.FORWARD_DIFFERS


def _deterministic(cell: Cell) -> Cell:
    backend = cell.backend
    patches = backend.patches.but(before_build=(*backend.patches.before_build, _PATCH))
    return cell.but(backend=backend.but(env=backend.env | _VARIABLES, patches=patches))
