"""Sees which of Megatron's fused kernels run. An option that is on does not show that."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax

SOFTMAX = "masked_softmax_fusion"
WHY_NO_SOFTMAX = (
    "Megatron takes that kernel only at a length above 16 that 4 divides, as with input=aligned, "
    "and only for some numbers of rows and heads"
)
# For each option, the functions through which Megatron enters its kernel.
_ENTRIES = {
    "bias_activation_fusion": "bias_swiglu_impl weighted_bias_swiglu_impl bias_geglu_impl bias_gelu_impl",
    "bias_dropout_fusion": "bias_dropout_add_fused_train bias_dropout_add_fused_inference",
    "cross_entropy_loss_fusion": "fused_vocab_parallel_cross_entropy te_parallel_cross_entropy",
    "apply_rope_fusion": "fused_apply_rotary_pos_emb fused_apply_mla_rope_for_q",
    "gradient_accumulation_fusion": "wgrad_gemm_accum_fp32 wgrad_gemm_accum_fp16",
}
_APEX = "fused_weight_gradient_mlp_cuda"
FUSIONS = (*_ENTRIES, SOFTMAX)


def watch_kernels(called: set[str]) -> None:
    """Adds each fusion to `called` when its kernel runs. Call it before the model is built."""
    watch_softmax(called)
    modules = [
        module
        for name, module in list(sys.modules.items())
        if module and name.startswith(("megatron.core.", _APEX))
    ]
    wrappers = {}
    for fusion, names in _ENTRIES.items():
        for function in {vars(module).get(name) for module in modules for name in names.split()} - {None}:
            wrappers[id(function)] = _recording(function, fusion, called)
    # A function is replaced wherever it was imported, since some modules give it another name.
    for module in modules:
        for name, value in list(vars(module).items()):
            if id(value) in wrappers:
                setattr(module, name, wrappers[id(value)])


def watch_softmax(called: set[str]) -> None:
    FusedScaleMaskSoftmax.forward_fused_softmax = _recording(
        FusedScaleMaskSoftmax.forward_fused_softmax, SOFTMAX, called
    )


def _recording(function: Any, fusion: str, called: set[str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def recorded(*arguments: Any, **options: Any) -> Any:
        called.add(fusion)
        return function(*arguments, **options)

    return recorded
