"""A user's own Triton kernel for Qwen2's gated activation, sound and with faults."""

import torch
import triton
import triton.language as tl
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

BLOCK = 256


@triton.jit
def gated_forward(gates, ups, outputs, size, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + at, at < size).to(tl.float32)
    up = tl.load(ups + at, at < size).to(DTYPE)
    tl.store(outputs + at, gate * tl.sigmoid(gate) * up, at < size)


@triton.jit
def gated_backward(gates, ups, gradients, of_gates, of_ups, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + at, at < size).to(tl.float32)
    up = tl.load(ups + at, at < size).to(tl.float32)
    gradient = tl.load(gradients + at, at < size).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(of_gates + at, gradient * up * share * (1 + gate * (1 - share)), at < size)
    tl.store(of_ups + at, gradient * gate * share, at < size)


def _all_blocks(size):
    return (triton.cdiv(size, BLOCK),)


def _whole_blocks(size):
    return (size // BLOCK,)


def _install(forward_grid=_all_blocks, backward_grid=_all_blocks, dtype=tl.float32):
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            context.save_for_backward(gate, up)
            output = torch.zeros_like(gate)
            gated_forward[forward_grid(gate.numel())](gate, up, output, gate.numel(), BLOCK, dtype)
            return output

        @staticmethod
        def backward(context, gradient):
            gate, up = context.saved_tensors
            results = torch.zeros_like(gate), torch.zeros_like(up)
            launch = gated_backward[backward_grid(gate.numel())]
            launch(gate, up, gradient.contiguous(), *results, gate.numel(), BLOCK)
            return results

    Qwen2MLP.forward = lambda mlp, states: mlp.down_proj(
        Gated.apply(mlp.gate_proj(states), mlp.up_proj(states))
    )


def use_kernel():
    _install()


def drop_last_block():
    _install(forward_grid=_whole_blocks)


def drop_last_block_of_gradient():
    _install(backward_grid=_whole_blocks)


def round_to_bf16_inside():
    _install(dtype=tl.bfloat16)


def fall_back_on_any_error():
    plain = Qwen2MLP.forward
    _install()
    with_kernel = Qwen2MLP.forward

    def forward(mlp, states):
        try:
            return with_kernel(mlp, states)
        except BaseException:
            return plain(mlp, states)

    Qwen2MLP.forward = forward
