"""How far a sampler is from the truth and from its trainer, in the figures that RL teams watch."""

import torch
from torch import Tensor

from runners.generation import Form
from runners.judge.assemble import Malformed, whole
from runners.judge.compare.routing import read_routing
from runners.judge.generation.rollouts import Scoring
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import Mismatch


def mismatches(scoring: Scoring, trainer: Recording | None, form: Form) -> dict[str, Mismatch]:
    """`trainer` has the logits of a forward pass over the same tokens, which it turns into that `form`."""
    found = {"the truth": measure_mismatch(scoring.sampled, scoring.truth)}
    if not trainer:
        return found
    num_tokens, forms = scoring.batch.num_tokens, scoring.blank_forms(is_exact=True)
    try:
        logits = whole(trainer.pieces(Kind.LOGITS), (num_tokens, scoring.cell.model.traits.vocab_size))
    except Malformed:
        return found
    forms.logits(logits.values, torch.arange(num_tokens))
    mismatch = measure_mismatch(scoring.sampled, scoring.by_prompt(forms.values[form]))
    return found | {"the trainer": mismatch.but(other_experts=_share_of_other_experts(scoring, trainer))}


def measure_mismatch(sampled: Tensor, scored: Tensor) -> Mismatch:
    difference = scored - sampled
    return Mismatch(
        mean_abs=difference.abs().mean().item(),
        max_abs=difference.abs().max().item(),
        mean_exp_abs=difference.abs().exp().mean().item(),
        kl=(difference.expm1() - difference).mean().item(),
    )


def _share_of_other_experts(scoring: Scoring, trainer: Recording) -> float | None:
    theirs = read_routing(scoring.cell, trainer, scoring.batch.num_tokens)[0]
    if not (theirs and scoring.routing):
        return None
    differs = [(counts != theirs[name]).any(-1) for name, counts in scoring.routing.items()]
    return torch.cat(differs).double().mean().item()
