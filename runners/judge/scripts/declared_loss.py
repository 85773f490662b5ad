"""Compares the loss that a trainer declares with the one that it ran backward from.

The formula is applied to the script's own log-probabilities. The noise of a 16-bit model is in those too, so
this tells two losses apart in any dtype.
"""

import math
from collections.abc import Iterator
from typing import get_args

import torch
from torch import Tensor

from runners.cell import Cell
from runners.formulas import Dpo, Formula, Grpo, GrpoMean
from runners.jobs.reference import ReferenceSpec
from runners.judge.assemble import assemble
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.judge.reference.losses.user_objective import Scores, linearise
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.trace.reader import TracedStep

_IN_FP32, _IN_16_BITS = 1e-3, 0.1  # how far the tokens' weights may lie from the formula's


def follows(
    cell: Cell, formula: Formula, step: TracedStep, recording: Recording, initial: Tensor | None = None
) -> bool:
    """Up to one factor, which the checks name. DPO needs the truth's `initial` cross entropies."""
    batch = step.batch
    if isinstance(formula, Dpo) and any(len(row.documents) != 1 for row in batch.rows):
        return False
    if isinstance(formula, Grpo):
        formula = formula.but(reference="given")
    losses = assemble(recording.pieces(Kind.TOKEN_LOSS), (batch.num_tokens, 1)).values[:, 0]
    spec = ReferenceSpec.of(cell.but(objective=cell.objective.but(formula=formula)))
    scores = Scores(losses, torch.zeros_like(losses))
    try:
        due = linearise(spec, batch, scores, losses if initial is None else initial)[1].losses
    except (KeyError, IndexError, RuntimeError):  # a subclass has batches of another form
        return False
    own = RecordedGradient.of(recording, batch.num_tokens).weights * batch.labelled
    is_rounded = initial is not None or any(rank.rounding != "none" for rank in step.ranks)
    tolerance = _IN_16_BITS if is_rounded and cell.dtype.num_bytes < 4 else _IN_FP32
    return bool((own - due * (own @ due) / (due @ due)).norm() <= tolerance * own.norm())


def known_mistake(cell: Cell, step: TracedStep, recording: Recording) -> str | None:
    """The usual mistake that turns the declared loss into the script's."""
    grpo = cell.objective.formula
    if not isinstance(grpo, Grpo) or follows(cell, grpo, step, recording):
        return None
    return next((what for wrong, what in _mistakes(grpo) if follows(cell, wrong, step, recording)), None)


def _mistakes(grpo: Grpo) -> Iterator[tuple[Grpo, str]]:
    yield grpo.but(sampler=None), "the sampler's importance weights are left out"
    yield grpo.but(beta=0.0), "the KL term is left out"
    yield grpo.but(epsilon_low=1.0, epsilon_high=math.inf, delta=None), "the ratios are not clipped"
    for mean in get_args(GrpoMean):
        yield grpo.but(mean=mean), f"the tokens are averaged as in {mean}, where loss_type is {grpo.mean}"


def has_no_advantage(step: TracedStep) -> bool:
    advantages = [row.fields.get("advantages") for row in step.batch.rows]
    return None not in advantages and not any(torch.tensor(values).any() for values in advantages)
