"""Reads the loss that one of TRL's trainers declares off its settings."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from runners.formulas import Dft, Dpo, DpoTerm, Formula, Grpo, GrpoMean, Reference, Rewards, SamplerWeights
from runners.recipe import CannotFollow

# The settings that the formulas leave out, each with the value at which it does nothing.
_IDLE_IN_DPO = {
    "f_divergence_type": "reverse_kl",
    "ld_alpha": None,
    "use_weighting": False,
    "sync_ref_model": False,
}
_IDLE_IN_GRPO = {
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "entropy_coef": 0.0,
    "use_adaptive_entropy": False,
}


def _is_a(trainer: Any, *names: str) -> bool:
    return any(
        base.__name__ in names and base.__module__.startswith("trl.") for base in type(trainer).__mro__
    )


def head_temperature(trainer: Any) -> float:
    """What its fused head divides the logits by."""
    return trainer.temperature if _is_a(trainer, "GRPOTrainer", "RLOOTrainer") else 1.0


def read_formula(trainer: Any) -> Formula | None:
    """None if it declares no other loss than a cross entropy. `CannotFollow` names a setting."""
    try:
        if _is_a(trainer, "DPOTrainer"):
            return _read_dpo(trainer)
        if _is_a(trainer, "GRPOTrainer"):
            return _read_grpo(trainer)
        if _is_a(trainer, "RewardTrainer"):
            return Rewards(centring=trainer.args.center_rewards_coefficient or 0.0)
    except AttributeError as error:
        raise CannotFollow(f"a trainer with no `{error.name}`, as in other releases of TRL") from None
    is_dft = _is_a(trainer, "SFTTrainer") and getattr(trainer.args, "loss_type", None) == "dft"
    return Dft() if is_dft else None


def _read_dpo(trainer: Any) -> Dpo:
    _require_idle(trainer, _IDLE_IN_DPO)
    for term in trainer.loss_types:
        if term not in get_args(DpoTerm):
            raise CannotFollow(f"DPO's loss_type={term}")
    if "robust" not in trainer.loss_types:
        _require_idle(trainer, {"label_smoothing": 0.0})
    return Dpo(
        reference=_reference(trainer),
        beta=trainer.beta,
        terms=tuple(zip(trainer.loss_types, trainer.loss_weights, strict=True)),
        label_smoothing=trainer.label_smoothing,
    )


def _read_grpo(trainer: Any) -> Grpo:
    _require_idle(trainer, _IDLE_IN_GRPO)
    if trainer.loss_type not in get_args(GrpoMean):
        raise CannotFollow(f"GRPO's loss_type={trainer.loss_type}")
    args, reference = trainer.args, _reference(trainer)
    if args.sync_ref_model:
        reference = "given"
    is_corrected = trainer.use_vllm and trainer.vllm_importance_sampling_correction
    return Grpo(
        reference=reference if trainer.beta else "none",
        mean=trainer.loss_type,
        epsilon_low=trainer.epsilon_low,
        epsilon_high=trainer.epsilon_high,
        delta=args.delta,
        has_sequence_ratios=trainer.importance_sampling_level == "sequence",
        beta=trainer.beta,
        weighs_divergence=args.use_bias_correction_kl,
        sampler=_read_sampler(trainer) if is_corrected else None,
        max_length=trainer.max_completion_length or 0,
        share_of_rollout=args.gradient_accumulation_steps / args.steps_per_generation,
    )


def _read_sampler(trainer: Any) -> SamplerWeights:
    unit, _, action = trainer.vllm_importance_sampling_mode.partition("_")
    most = trainer.vllm_importance_sampling_clip_max
    return SamplerWeights(
        is_of_sequences=unit == "sequence",
        masks=action == "mask",
        least=trainer.vllm_importance_sampling_clip_min or 0.0,
        most=math.inf if most is None else most,
    )


def _reference(trainer: Any) -> Reference:
    """TRL keeps a copy, called `ref`, of an adapter that it was given. One that it made, it switches off."""
    adapters = getattr(trainer.model, "peft_config", {})
    return "without adapter" if adapters and "ref" not in adapters else "initial"


def _require_idle(trainer: Any, idle: Mapping[str, Any]) -> None:
    for name, value in idle.items():
        if (given := getattr(trainer, name, getattr(trainer.args, name, value))) != value:
            raise CannotFollow(f"{name}={given}")
