"""The settings of the losses that a trainer declares, and for which the truth has a formula."""

import math
from typing import Literal

from runners.base.records import Record

DpoTerm = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "bco_pair",
    "nca_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "sft",
]
GrpoMean = Literal["grpo", "bnpo", "dapo", "dr_grpo"]
# The model that a policy is held close to. `given`: the batch has its log-probabilities.
Reference = Literal["initial", "without adapter", "given", "none"]


class Dft(Record):
    name: Literal["DFT"] = "DFT"
    reference: Reference = "none"

    def __str__(self) -> str:
        return self.name


class Rewards(Record):
    name: Literal["Bradley-Terry"] = "Bradley-Terry"
    reference: Reference = "none"
    centring: float  # the coefficient of the square of each pair's sum

    def __str__(self) -> str:
        return "Bradley and Terry's loss of pairs" + (
            f", centred by {self.centring:g}" if self.centring else ""
        )


class Dpo(Record):
    name: Literal["DPO"] = "DPO"
    reference: Reference
    beta: float
    terms: tuple[tuple[DpoTerm, float], ...]  # each with its weight
    label_smoothing: float  # of `robust`

    def __str__(self) -> str:
        return f"DPO ({' + '.join(term for term, _ in self.terms)}) with beta {self.beta:g}"


class SamplerWeights(Record):
    """The importance weights of tokens that another engine drew."""

    is_of_sequences: bool
    masks: bool  # one that is out of bounds becomes 0, and not the bound
    least: float = 0.0
    most: float = math.inf


class Grpo(Record):
    name: Literal["GRPO"] = "GRPO"
    reference: Reference
    mean: GrpoMean
    epsilon_low: float
    epsilon_high: float
    delta: float | None  # the highest ratio that counts where the advantage is negative
    has_sequence_ratios: bool
    beta: float
    weighs_divergence: bool  # by the ratio
    sampler: SamplerWeights | None
    max_length: int  # of a completion
    share_of_rollout: float  # that one step trains on

    def __str__(self) -> str:
        weights = ", with the sampler's importance weights" if self.sampler else ""
        clip = f"clipped to [{1 - self.epsilon_low:g}, {1 + self.epsilon_high:g}]"
        return f"GRPO ({self.mean}) with beta {self.beta:g}, {clip}{weights}"


Formula = Dft | Rewards | Dpo | Grpo
