"""The phases that a rank goes through, and the kinds of tensor that it can record in them."""

from enum import StrEnum
from pathlib import Path

from runners.recipe import STEPS_AFTER_RELOAD

# Each phase ends with one file for each rank.
INITIAL = "initial"  # the weights as they were loaded
EXPORTED = "exported"  # the same weights, as the backend file's `export` returns them
FORWARD = "forward"
UNTRAINED = "untrained"  # a script's masters and adapter, before its first step
DECODE = "decode"  # generation through the engine's cache
RESCORED = "rescored"  # one forward pass over what it generated
TRAINED = "trained"  # after the last optimizer step
EXPORTED_AGAIN = "exported_again"  # the trained weights, as `export` returns them
MERGED = "merged"  # the trained weights, with the adapter merged into them
CONTINUED = "continued"  # stands for the steps that follow a save or a load
WEIGHTS_ONLY = "weights_only"  # the masters after a load that leaves out the optimizer's state
EVERY_STEP = "every step"  # stands for the phases of all the optimizer steps


def step_phase(step: int) -> str:
    return f"step{step + 1}"


def continued_phase(step: int) -> str:
    return f"{CONTINUED}{step + 1}"


def handed_phases(update: int, num_updates: int) -> tuple[str, str]:
    """Those in which a trainer records its weights for an update of its sampler, and its `export`."""
    if update == num_updates - 1:
        return TRAINED, EXPORTED_AGAIN
    return f"handed{update + 1}", f"handed{update + 1}_exported"


def synced_phase(update: int) -> str:
    """A sampler's generation after this update of its weights."""
    return f"synced{update + 1}"


def kink_phase(phase: str, number: int) -> str:
    """Not a rank's phase: in it the reference keeps what crossing one kink adds to the gradient."""
    return f"{phase}_kink{number}"


def in_order(num_steps: int) -> list[str]:
    """Every phase that a rank can go through."""
    before = [INITIAL, EXPORTED, UNTRAINED, FORWARD, DECODE, RESCORED, *map(synced_phase, range(num_steps))]
    steps, continued = map(step_phase, range(num_steps)), map(continued_phase, range(STEPS_AFTER_RELOAD))
    return [*before, *steps, TRAINED, EXPORTED_AGAIN, MERGED, *continued, WEIGHTS_ONLY]


FIRST_STEP = step_phase(0)


def phase_file(folder: Path, phase: str, rank: int) -> Path:
    return folder / f"{phase}.rank{rank}.safetensors"


def has_ended(folder: Path, phase: str, num_ranks: int) -> bool:
    return all(phase_file(folder, phase, rank).exists() for rank in range(num_ranks))


class Kind(StrEnum):
    LAYER = "layer"
    LOGITS = "logits"
    TOKEN_LOSS = "token_loss"
    ROUTING = "routing"
    ROUTER_LOGITS = "router_logits"
    ROUTER_SCORES = "router_scores"  # what a router takes its top k of
    GROUP_SCORES = "group_scores"  # the same for its groups of experts
    LOSS = "loss"
    # A script's gradient at its logits: as the factor of each token's cross entropy, or else as it is.
    TOKEN_WEIGHT = "token_weight"
    LOGIT_GRAD = "logit_grad"
    # The gradient that goes past them: to the last hidden states, the balancing loss or a weight.
    HIDDEN_GRAD = "hidden_grad"
    IMBALANCE_GRAD = "imbalance_grad"
    DIRECT_GRAD = "direct_grad"
    LOSS_TERMS = "loss_terms"  # a few numbers for each position, which show label smoothing and a z-loss
    GRAD_NORM = "grad_norm"
    GRAD = "grad"
    CLIPPED = "clipped"  # a script's gradient as its optimizer got it
    STATE = "state"  # what its optimizer held before the first step
    WEIGHT = "weight"
    MASTER = "master"
    MISMATCH = "mismatch"  # a weight's difference from the source, in place of its values
