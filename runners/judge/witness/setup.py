"""Looks for evidence that the ranks ran in the cell's dtype and layout, whichever checks were asked for.

An engine that ignored either would still get the right numbers. What cannot be seen becomes a note.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from runners.declared.phases import DECODE, FIRST_STEP, FORWARD, INITIAL
from runners.judge.assemble import Malformed, count_copies
from runners.judge.compare.split import SplitCheck, optimizer_is_split, too_many_copies
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, contradiction
from runners.judge.witness.data_faults import data_faults
from runners.judge.witness.fp8 import fp8_contradictions
from runners.models.training.token_weights import microbatch_tokens
from runners.observe.pieces import Kind
from runners.observe.product_counts import Work
from runners.parameters import Role

# A rank that does this share of the whole model's products for its tokens has not split the model.
_WHOLE = 0.95


def contradictions(evidence: Evidence) -> list[Finding]:
    phases = (FORWARD, DECODE, FIRST_STEP)
    works = [
        (f"rank {rank}", work)
        for phase in phases
        for rank, work in enumerate(evidence.trace.product_counts(phase))
    ]
    _note_equal_counts(evidence)
    try:
        return [
            *dtype_contradictions(evidence, works),
            *_weights(evidence),
            *_tokens(evidence),
            *_optimizer(evidence),
            *data_faults(evidence),
        ]
    except Malformed as problem:
        return [broken("", problem)]


def _note_equal_counts(evidence: Evidence) -> None:
    """A mean of the microbatches' means is then the mean over the tokens."""
    if evidence.cell.num_steps:
        labelled = evidence.batch.labelled
        counts = [int(labelled[tokens].sum()) for tokens in microbatch_tokens(evidence.cell, evidence.batch)]
        if len(counts) > 1 and len(set(counts)) == 1:
            evidence.not_witnessed("how the loss is averaged", "all label counts are equal")


def dtype_contradictions(
    evidence: Evidence, works: Sequence[tuple[str, Work]], where: str = ""
) -> Iterator[Finding]:
    dtype, is_seen, parameters = evidence.cell.dtype, False, evidence.traits.parameters
    if dtype.fp8_products and works:
        yield from fp8_contradictions(evidence, works)
        return
    # An adapter may compute in fp32. It trains and the weights beside it do not, so it has more products.
    sizes = {name: math.prod(shape) for name, shape in parameters.shapes.items()}
    adapter = sum(sizes[name] for name in parameters.with_role(Role.ADAPTER))
    in_blocks = sum(size for name, size in sizes.items() if parameters[name].layer is not None)
    least_share = 0.5 * max(1, in_blocks - adapter) / (in_blocks + adapter)
    for who, work in works:
        # A head in fp32 is common and harmless, so it counts only if it cannot be told from the blocks.
        if counts := Counter(work.multiplications or work.like_head):
            is_seen = True
            usual = counts.most_common(1)[0][0]
            if usual != dtype.torch_name and evidence.cell.autocasts and counts[dtype.torch_name]:
                # As transformers' grouped experts do.
                evidence.not_witnessed(f"{dtype.name} in most products", f"autocast leaves them in {usual}")
            elif usual != dtype.torch_name and counts[dtype.torch_name] <= least_share * counts.total():
                yield broken("", f"{who} computes in {usual}, though the cell says {dtype.name}")
    if not is_seen:
        evidence.not_witnessed(dtype.name + where, "no linear layer was seen to run through torch")


def _weights(evidence: Evidence) -> Iterator[Finding]:
    layout = evidence.cell.layout
    if not layout.splits_weights:
        return
    recording = evidence.ranks(INITIAL) if evidence.has(INITIAL) else None
    kind = Kind.MISMATCH if recording and recording.names(Kind.MISMATCH) else Kind.WEIGHT
    if not recording or not recording.names(kind):
        yield from _share_of_work(evidence)
        return
    split = SplitCheck(evidence.traits, layout, evidence.trace.shards_weights)
    for name, shape in evidence.source.shapes.items():
        if pieces := recording.pieces(kind, name):
            try:
                yield from split.parameter(name, pieces, int(count_copies(pieces, shape).max()))
            except Malformed as problem:
                yield contradiction(name, str(problem))
    yield from split.stages()


def _share_of_work(evidence: Evidence) -> Iterator[Finding]:
    """A class with no `weights` does not say what it holds, but its products show what it computes."""
    traits, layout = evidence.traits, evidence.cell.layout
    used = traits.experts_per_token / max(1, traits.num_experts)
    whole = sum(
        math.prod(parameter.shape) * (used if parameter.role is Role.EXPERT else 1)
        for parameter in traits.parameters.parameters.values()
        if parameter.layer is not None and len(parameter.shape) > 1
    )
    works = evidence.trace.product_counts(FORWARD) if layout.tp * layout.pp > 1 else []
    for rank, work in enumerate(works):
        # Under sp, a rank may report logits for only its part of the positions that it computed.
        positions = work.positions * (layout.tp if layout.sp else 1)
        beyond_head = sum(work.like_head.values()) - positions * traits.vocab_size * traits.hidden_size
        in_blocks = sum(work.multiplications.values()) + max(0, beyond_head)
        if positions and in_blocks >= _WHOLE * whole * positions:
            yield broken(
                traits.anatomy.blocks, f"rank {rank} runs the whole model, though {layout.name} splits it"
            )
    evidence.not_witnessed(f"how {layout.name} splits the weights", "the backend reports none")


def _tokens(evidence: Evidence) -> Iterator[Finding]:
    layout, traits, seen = evidence.cell.layout, evidence.traits, set()
    records = []
    if layout.dp * layout.cp > 1:
        records += [(FORWARD, Kind.LOGITS, ""), (FIRST_STEP, Kind.TOKEN_LOSS, "")]
    if layout.sp:
        records += [(phase, Kind.LAYER, traits.tapped_modules[1]) for phase in (FORWARD, FIRST_STEP)]
    is_shared_out = False
    for phase, kind, name in records:
        if not evidence.has(phase) or not (pieces := evidence.ranks(phase).pieces(kind, name)):
            continue
        seen.add(kind)
        tokens_of: dict[int, list[int]] = defaultdict(list)
        for rank, piece in pieces:
            # Under tp, the ranks of one group may each hold other columns of the same tokens.
            if piece.tokens is not None and piece.start[-1] == 0:
                tokens_of[rank] += piece.tokens.tolist()
        is_split = kind is Kind.LAYER or any(piece.start[-1] for _, piece in pieces)
        copies = max(Counter(itertools.chain(*tokens_of.values())).values(), default=0)
        yield from too_many_copies(name or traits.anatomy.head, copies, 1 if is_split else layout.tp)
        is_shared_out |= kind is not Kind.LAYER and len(set(map(frozenset, tokens_of.values()))) > 1
    if layout.sp and Kind.LAYER not in seen:
        evidence.not_witnessed("sp", "the backend reported no layer's output")
    if layout.dp * layout.cp > 1 and not (is_shared_out or evidence.trace.chose_its_tokens):
        evidence.not_witnessed(
            f"how {layout.name} shares out the tokens", "no two ranks reported different ones"
        )


def _optimizer(evidence: Evidence) -> Iterator[Finding]:
    layout = evidence.cell.layout
    if not layout.zero:
        return
    if not evidence.has(FIRST_STEP) or not evidence.ranks(FIRST_STEP).names(Kind.MASTER):
        if layout.zero < 3:  # the weights witness zero3
            evidence.not_witnessed(f"zero{layout.zero}", "no optimizer's state was seen")
        return
    yield from _zero_stage(evidence)
    for name in evidence.source.trained:
        if (parameter := evidence.traits.parameters[name]).layer is not None:
            copies = count_copies(evidence.ranks(FIRST_STEP).pieces(Kind.MASTER, name), parameter.shape)
            yield from optimizer_is_split(layout, name, int(copies.max()))


def _zero_stage(evidence: Evidence) -> Iterator[Finding]:
    """Every stage splits the masters alike, so only the engine's own word tells stage 2 from stage 1."""
    layout, report = evidence.cell.layout, evidence.trace.report
    stage = report.engine.get("zero_stage") if report else None
    if stage and stage != str(layout.zero):
        yield broken("", f"the engine runs ZeRO stage {stage}, though the cell says {layout.name}")
    elif not stage and layout.zero == 2:
        evidence.not_witnessed("that zero2 splits the gradients", "`details` has no zero_stage")
