"""Faults that stand beside an engine's known one, and show only on the path where that one does."""

import torch


def shift_masked_rows(model):
    """Rows in which a second document starts, or the first starts after padding, are moved by one token."""

    def shift(_module, arguments):
        input_ids, position_ids, *rest = arguments
        is_masked = (position_ids[:, 1:] == 0).any(-1, keepdim=True) & (input_ids[:, -1:] != 0)
        return input_ids.roll(1, -1).where(is_masked, input_ids), position_ids, *rest

    model.register_forward_pre_hook(shift)


def leak_accumulated_gradient(model):
    weight = model.model.norm.weight

    def leak(_new):
        if weight.grad is not None:
            weight.grad *= 0.9

    weight.register_hook(leak)


def overclip_without_zero():
    import deepspeed.runtime.engine as engine

    clip = engine.clip_grad_norm_
    engine.clip_grad_norm_ = lambda max_norm, **rest: clip(max_norm=0.9 * max_norm, **rest)


def inflate_fused_loss_gradient():
    from megatron.core.fusions import fused_cross_entropy

    calculate = fused_cross_entropy.calculate_gradients
    fused_cross_entropy.calculate_gradients = lambda *args: calculate(*args).to(torch.float32) * 1.005


def shrink_batched_gradients():
    from megatron.core.pipeline_parallel import p2p_communication

    exchange = p2p_communication._batched_p2p_ops

    def shrunk(*, tensor_send_prev, **rest):
        return exchange(
            tensor_send_prev=None if tensor_send_prev is None else 0.99 * tensor_send_prev, **rest
        )

    p2p_communication._batched_p2p_ops = shrunk
