"""The evidence that a cell's products ran in fp8, and how large a fault that dtype can hide."""

import math
import statistics
from collections.abc import Iterator, Sequence

from runners.declared.phases import FIRST_STEP, FORWARD
from runners.judge.compare.fp8_layers import fp8_layer_findings
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken
from runners.judge.reference.tensors import floor_key
from runners.models.training.fp8_layers import fp8_matrices
from runners.notes import not_tested
from runners.observe.pieces import Kind
from runners.observe.product_counts import FP8, Work
from runners.parameters import Role
from runners.traits import Traits

# Of the products that could be in fp8. Recipes keep some layers in bf16, or the whole backward pass.
_LEAST, _NEARLY_ALL = 0.3, 0.85


def fp8_contradictions(evidence: Evidence, works: Sequence[tuple[str, Work]]) -> Iterator[Finding]:
    """The floor would pass a run in bf16, so fp8 must be seen, and is never only `not witnessed`."""
    possible = _possible_share(evidence.traits)
    for who, work in works:
        # Where a block is as wide as the vocabulary, its products are among the head's.
        counts = work.multiplications or work.like_head
        share = counts.get(FP8, 0) / max(1, sum(counts.values()))
        if not share:
            usual = max(counts, key=counts.__getitem__, default="")
            seen = f"computes in {usual}" if usual else "ran no product through torch"
            hint = "; torchao's emulate=True multiplies in fp32 too" if usual == "float32" else ""
            yield broken("", f"{who} {seen}, though the cell says {evidence.cell.dtype.name}{hint}")
        elif share < _LEAST * possible:
            yield broken("", f"{who} runs only {share:.0%} of its blocks' products in fp8")
        elif share < _NEARLY_ALL * possible:
            evidence.not_witnessed("fp8 in all linear layers", "some of their products ran in another dtype")
    if not any(fp8_layer_findings(evidence.cell, [work for _, work in works])):
        evidence.not_witnessed("each fp8 layer's own product", "they are compiled, split or fused")
    if evidence.traits.moe_layers:
        evidence.not_witnessed("fp8 in the experts", "stacked experts are no linear layers")
    _note_hidden_faults(evidence)


def _possible_share(traits: Traits) -> float:
    parameters = traits.parameters
    # A frozen weight has two products in a step, and an adapter's has three.
    uses = {Role.EXPERT: traits.experts_per_token / max(1, traits.num_experts), Role.ADAPTER: 2}
    in_blocks = sum(
        math.prod(parameter.shape) * uses.get(parameter.role, 1)
        for parameter in parameters.parameters.values()
        if parameter.layer is not None and len(parameter.shape) > 1
    )
    return sum(math.prod(parameters[name].shape) for name in fp8_matrices(parameters)) / in_blocks


def _note_hidden_faults(evidence: Evidence) -> None:
    cell, reference, sizes = evidence.cell, evidence.shared, []
    if logits := reference.floors.get(floor_key(FORWARD, Kind.LOGITS)):
        sizes.append(f"logits that are off by {_about(logits.rms * cell.limits.rms)}")
    if FIRST_STEP in reference.truth:
        usual = statistics.median(floor.rms for floor in reference.gradient_floors(FIRST_STEP).values())
        sizes.append(f"gradients that are off by {_about(usual * cell.limits.parameter)}")
    if sizes:
        what = f"In fp8, {cell.model.name} can pass with {', and '.join(sizes)}"
        evidence.notes.append(not_tested(f"{what}. depth= narrows that; run bf16 and fp32 too."))


def _about(share: float) -> str:
    """Rounded up, so that the cells of one model mostly share a note."""
    return f"{math.ceil(10 * share) / 10:.0%}" if math.isfinite(share) else "any amount"
