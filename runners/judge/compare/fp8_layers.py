"""Judges each fp8 linear layer alone, by what the ranks measured against its own input and weight."""

from collections.abc import Iterator, Sequence

from runners.cell import Cell
from runners.judge.findings import Finding
from runners.models.hf.wrapped_names import unwrapped
from runners.models.training.fp8_layers import fp8_matrices
from runners.observe.product_counts import Work


def fp8_layer_findings(cell: Cell, works: Sequence[Work]) -> Iterator[Finding]:
    layers = [name.removesuffix(".weight") for name in fp8_matrices(cell.model.traits.parameters)]
    for work in works:
        for called, errors in work.fp8_layers.items():
            wrapped = "." + unwrapped(called).removesuffix(".base_layer")
            if not (name := next((layer for layer in layers if wrapped.endswith(f".{layer}")), None)):
                continue
            scale, rms = errors.scale, errors.rms
            what = (
                f"its fp8 product is {1 + scale.error:.3g} × that of its own input and weight, "
                "as with a stale or wrong scale"
            )
            yield Finding(name, what, abs(scale.error), scale.floor, cell.limits.scale, rule="scale")
            what = (
                f"its fp8 product is {rms.error:.0%} off that of its own input and weight, "
                "as when a stale scale clips values"
            )
            yield Finding(name, what, rms.error, rms.floor, cell.limits.rms, rule="rms")
