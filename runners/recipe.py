"""How a cell trains: what it minimises, and with which optimizer. The truth follows both."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from runners.base.records import Record
from runners.formulas import Formula

LossMean = Literal["tokens", "microbatches"]
BalancingLoss = Literal["pooled", "per_layer", "none"]
ZPositions = Literal["the labelled positions", "every position", "every position but a row's last"]
MuonGain = Literal["shape_scaling", "spectral", "unit_rms_norm"]
# `reload` takes up to this many steps beyond the cell's own, and needs their rates too.
STEPS_AFTER_RELOAD = 2
# A threshold that no gradient norm reaches. With 0 for `clip_grad` or `gradient_clipping`, Megatron and
# DeepSpeed would skip their clipping code, which also computes the norm.
NO_CLIP = 1e30
RECORDED = "recorded"  # the `objective` that takes a script's word for its loss


class CannotFollow(Exception):
    """The backend declares something that the truth has no model of. The message names it."""


class RouterLosses(Record):
    """The coefficients of Megatron's further losses, each a sum over the routers, and how a router scores."""

    row_balancing: NonNegativeFloat = 0.0  # a balancing loss within each row
    global_balancing: NonNegativeFloat = 0.0  # one by the experts' load on all ranks, so far in the step
    z_loss: NonNegativeFloat = 0.0  # the mean square of the logsumexp of a router's logits
    is_sigmoid: bool = False  # a balancing loss takes normalised sigmoids, and no softmax
    # It counts each token's best scores, though a bias or groups send the token to other experts.
    counts_best_scores: bool = False


class Objective(Record):
    loss_mean: LossMean = "tokens"
    # The experts' balancing loss. `pooled` is Hugging Face's definition, and `per_layer` Megatron's.
    balancing_loss: BalancingLoss = "none"
    balancing_coefficient: NonNegativeFloat = 0.0
    routers: RouterLosses = RouterLosses()
    prediction_depth: NonNegativeInt = 0  # how many further tokens a head predicts, with a block for each
    prediction_factor: NonNegativeFloat = 0.0  # of the mean of those blocks' losses
    label_smoothing: NonNegativeFloat = 0.0  # the share of each label that is spread over the vocabulary
    z_loss: NonNegativeFloat = 0.0  # the coefficient of the mean square of the logits' logsumexp
    z_positions: ZPositions = "the labelled positions"
    is_models_own: bool = False  # the loss is what the model's own code returns, and not the cross entropy
    function: str | None = None  # the user's own loss over the labelled tokens' log-probabilities
    formula: Formula | None = None  # a loss that the script's trainer declares
    temperature: PositiveFloat = 1.0  # what the logits are divided by
    # The folder with each step's gradient at the logits. The truth runs backward from that, with no loss.
    recorded_in: Path | None = None

    @property
    def balances(self) -> bool:
        return self.balancing_loss != "none"

    @property
    def has_router_loss(self) -> bool:
        routers = self.routers
        return bool(self.balances or routers.row_balancing or routers.global_balancing or routers.z_loss)

    @property
    def is_another_loss(self) -> bool:
        """Than a mean of cross entropies."""
        return bool(self.function or self.formula)

    @property
    def is_regularised(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)

    @property
    def depends_on_microbatches(self) -> bool:
        return self.loss_mean == "microbatches" or self.has_router_loss or self.is_another_loss


class Muon(Record):
    coefficients: tuple[float, float, float]
    num_iterations: int
    matches_adamw: bool  # its update is scaled to the RMS of AdamW's
    later_coefficients: tuple[tuple[float, float, float], ...] = ()  # the iterations go through all in turn
    gain: MuonGain = "shape_scaling"  # otherwise, how the matrix's shape scales its update
    gain_factor: PositiveFloat = 1.0
    iterates_in_bf16: bool = True


class MuonMatrices(Record):
    """The matrices that an engine gives to Muon. Its other parameters follow the rest of the recipe."""

    muon: Muon
    momentum: NonNegativeFloat
    nesterov: bool
    eps: PositiveFloat
    stacks: tuple[tuple[str, ...], ...]  # for each matrix, the parameters whose rows it is made of


class Recipe(Record):
    lr: NonNegativeFloat
    eps: PositiveFloat
    betas: tuple[float, float]
    weight_decay: NonNegativeFloat
    clip_fraction: PositiveFloat  # of the truth's first gradient norm; used if `clip` is None
    optimizer: Literal["adamw", "adam", "sgd", "muon"] = "adamw"  # `adam` adds the decay to the gradient
    muon: Muon | None = None
    matrices: MuonMatrices | None = None
    router_bias_rate: NonNegativeFloat = 0.0  # how far each step moves a router's bias toward an even load
    momentum: NonNegativeFloat = 0.0  # SGD's and Muon's
    nesterov: bool = False
    decays_vectors: bool = False  # whether norms and biases decay too
    decays_stacked_biases: bool = True  # the experts' biases, which Hugging Face holds as one matrix
    clip: NonNegativeFloat | None = None  # a declared threshold; 0 turns clipping off
    rates: tuple[NonNegativeFloat, ...] = ()  # of each step under a schedule; if empty, all use `lr`
    # The engine does not read these. Its rank applies them around each step of its optimizer, and each clip.
    rate_factor: PositiveFloat = 1.0
    decay_factor: PositiveFloat = 1.0
    clip_factor: PositiveFloat = 1.0
    levels_rates: bool = False  # every group gets the rate of the fastest
    is_raised: bool = False  # `step` has passed at the rates that were asked for, and these are larger

    def rate(self, step: int) -> float:
        return self.rate_factor * (self.rates[step] if self.rates else self.lr)

    def stack_of(self, name: str) -> tuple[str, ...]:
        """The parameters that Muon takes as one matrix with this one. None, if it is not in `matrices`."""
        stacks = self.matrices.stacks if self.matrices else ()
        return next((stack for stack in stacks if name in stack), ())

    def of(self, name: str) -> "Recipe":
        """The rule for one parameter."""
        if not (self.matrices and self.stack_of(name)):
            return self
        own = self.matrices
        return self.but(
            optimizer="muon", muon=own.muon, momentum=own.momentum, nesterov=own.nesterov, eps=own.eps
        )

    def decay_of(self, name: str, num_dimensions: int) -> float:
        is_vector = num_dimensions <= 1 or (name.endswith("bias") and not self.decays_stacked_biases)
        return 0.0 if is_vector and not self.decays_vectors else self.decay_factor * self.weight_decay

    @property
    def clips(self) -> bool:
        return self.clip != 0

    @property
    def fresh_clip(self) -> float:
        """The threshold after a load of the weights alone.

        Unless one is declared it is out of reach, so that a fault in clipping fails `step` and not `reload`.
        """
        return self.clip or NO_CLIP

    @property
    def num_continued_steps(self) -> int:
        """A loaded optimizer holds the next step's rate, so a restarted schedule shows one step later."""
        return STEPS_AFTER_RELOAD if len(set(self.rates)) > 1 else 1
