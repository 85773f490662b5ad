"""Patches that each undo one known fault of DeepSpeed, and leave the rest of that path running.

ZeRO stage 1 avoids most of them too, but by another optimizer, clip and reduction. A run with it says nothing
of a second fault in the ones that the cell used.

One runs only where a backend file or a fault's `workaround` names it.
"""

import functools
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from deepspeed import DeepSpeedEngine, PipelineEngine
from deepspeed.runtime.fp16 import unfused_optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe.schedule import ReduceTiedGrads
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from runners.backends.deepspeed.internals import loss_scale
from runners.backends.deepspeed.ulysses import sdpa_within_documents


@functools.cache
def clip_by_all_stages() -> None:
    """Make each parameter of each stage count once in the norm that fp32 gradients are clipped by.

    `clip_grad_norm_` counts a parameter on model-parallel rank 0, or if it is marked as split. A pipeline
    numbers those ranks across its stages, so the later stages' parameters need the mark.
    """
    clip = DeepSpeedEngine.clip_fp32_gradients

    def clip_with_marks(engine: Any) -> None:
        is_first_slice = engine.mpu.get_slice_parallel_rank() == 0
        with ExitStack() as marks:
            for parameter in engine.module.parameters():
                is_tied_copy = getattr(parameter, "ds_pipe_replicated", False)
                counts = not is_tied_copy and (is_first_slice or is_model_parallel_parameter(parameter))
                for mark in ("model_parallel", "tensor_model_parallel"):
                    marks.enter_context(patch.object(parameter, mark, counts, create=True))
            clip(engine)

    DeepSpeedEngine.clip_fp32_gradients = clip_with_marks


@functools.cache
def apply_loss_scale() -> None:
    """Multiply the loss by the scale that the fp16 optimizer will divide the gradients by."""
    backward = DeepSpeedEngine.backward

    def scaled_backward(engine: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        scale = 1 if engine.zero_optimization() else loss_scale(engine)
        return backward(engine, loss * scale, *args, **kwargs) / scale

    DeepSpeedEngine.backward = scaled_backward


def skip_step_while_built() -> None:
    """Leave out the step on zero gradients that creates the optimizer's state, as a real step does too."""
    for wrapper in (FP16_Optimizer, FP16_UnfusedOptimizer):
        wrapper.initialize_optimizer_states = lambda _optimizer: None


@functools.cache
def mark_gradients_for_norm() -> None:
    """Give each gradient the marks that say whether its parameter is split under tp, or a tied copy under pp.

    `get_weight_norm` looks for them, but `FP16_UnfusedOptimizer` hands it the bare gradients.
    """
    take_gradients = unfused_optimizer.split_params_grads_into_shared_and_expert_params

    def take_marked_gradients(parameters: list[nn.Parameter]) -> Any:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                gradient.model_parallel = is_model_parallel_parameter(parameter)
                gradient.ds_pipe_replicated = getattr(parameter, "ds_pipe_replicated", False)
        return take_gradients(parameters)

    unfused_optimizer.split_params_grads_into_shared_and_expert_params = take_marked_gradients


@functools.cache
def sum_tied_accumulated_gradients() -> None:
    """Sum a tied weight's `grad_accum` over its stages. The pipeline looks only at `grad`, which is None."""
    instructions = PipelineEngine._INSTRUCTION_MAP  # it holds the functions, so a new method would not run
    reduce_tied = instructions[ReduceTiedGrads]

    def reduce_accumulated_too(engine: Any) -> None:
        reduce_tied(engine)
        for weight, group in engine.module.get_tied_weights_and_groups():
            if weight.grad is None and getattr(weight, "grad_accum", None) is not None:
                dist.all_reduce(weight.grad_accum, group=group)

    instructions[ReduceTiedGrads] = reduce_accumulated_too


@functools.cache
def rebuild_mask_under_ulysses() -> None:
    """Give sdpa the mask that Ulysses drops, rebuilt from the gathered position ids."""
    forward = UlyssesSPAttentionHF.forward

    def masked_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
        if attention.attn is sdpa_attention_forward:
            attention.attn = sdpa_within_documents
        return forward(attention, *args, **kwargs)

    UlyssesSPAttentionHF.forward = masked_forward
