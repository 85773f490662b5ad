"""Faults in Megatron's prediction head, its routers' losses and bias, and its Muon."""

import importlib

from megatron.core.models.gpt import gpt_model
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe import router
from torch.optim.optimizer import register_optimizer_step_pre_hook

finalize = importlib.import_module("megatron.core.distributed.finalize_model_grads")


def _count_with(count):
    counting = gpt_model if hasattr(gpt_model, "roll_tensor") else multi_token_prediction  # 0.16, or later
    roll = counting.roll_tensor

    def roll_and_count(tensor, **options):
        rolled, _ = roll(tensor, **options)
        return rolled, count(tensor, rolled)

    counting.roll_tensor = roll_and_count


def count_labels():
    """The healthy twin of the two below."""
    _count_with(lambda _mask, rolled: rolled.sum())


def count_all_positions():
    _count_with(lambda _mask, rolled: rolled.new_tensor(rolled.numel()))


def count_labels_before_shift():
    _count_with(lambda mask, _rolled: mask.sum())


def drop_z_loss():
    compute = router.z_loss_func
    router.z_loss_func = lambda *args, **options: 0 * compute(*args, **options)


def balance_whole_microbatch():
    """`seq_aux_loss` as if the microbatch were one row."""
    apply = router.TopKRouter._apply_seq_aux_loss

    def as_one_row(own, probs, scores, chosen, length, num_rows, **options):
        return apply(own, probs, scores, chosen, length * num_rows, 1, **options)

    router.TopKRouter._apply_seq_aux_loss = as_one_row


def favour_busy_experts():
    update = finalize.get_updated_expert_bias
    finalize.get_updated_expert_bias = lambda loads, bias, rate: update(loads, bias, -rate)


def overshoot_with_muon():
    """By a fifth, which is less than fp32's limit times the error of its iterations in bf16."""

    def scale_gain(optimizer, *_):
        if "Muon" in type(optimizer).__name__ and not hasattr(optimizer, "overshoots"):
            orthogonalize, optimizer.overshoots = optimizer.orthogonalize, True
            optimizer.orthogonalize = lambda *args, **options: 1.2 * orthogonalize(*args, **options)

    register_optimizer_step_pre_hook(scale_gain)
