"""On a CPU, Megatron's own local layers take the place of Transformer Engine's and of the CUDA kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runners.backends.script.hosting.host import Host
from runners.backends.script.megatron.packing import document_bounds
from runners.backends.script.wrapping import around
from runners.base.imports import after_import
from runners.traits import OWN

# Each setting that needs a GPU, with the value at which it needs none. The flags and the configs share most.
_WITHOUT_KERNELS: dict[str, Any] = {
    **dict.fromkeys(("fp8", "fp4")),
    **dict.fromkeys(("fp8_param", "fp4_param", "fp8_param_gather", "fp4_param_gather"), False),
    **dict.fromkeys(("masked_softmax_fusion", "apply_rope_fusion", "gradient_accumulation_fusion"), False),
    **dict.fromkeys(("moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion"), False),
    **dict.fromkeys(("tp_comm_overlap", "delay_wgrad_compute", "fused_residual_rmsnorm"), False),
    **dict.fromkeys(("use_te_activation_func", "use_transformer_engine_op_fuser"), False),
    **dict.fromkeys(("enable_cuda_graph", "external_cuda_graph"), False),
    "cuda_graph_impl": "none",
}
# The same, where the stand-in for Transformer Engine says all that there is to say.
_WITHOUT_TE = {
    **dict.fromkeys(("persist_layer_norm", "te_rng_tracker", "use_te_rng_tracker"), False),
    "no_persist_layer_norm": True,
    "use_transformer_engine_full_layer_spec": False,
}


def turn_off_kernels(host: Host, settings: Any) -> None:
    """`settings` are Megatron-LM's flags, or a config that has a `TransformerConfig`'s fields."""
    _set(settings, _WITHOUT_TE)
    changed = _set(settings, _WITHOUT_KERNELS)
    if getattr(settings, "transformer_impl", None) == "transformer_engine":
        settings.transformer_impl = "local"
        _note_local_layers(host)
    if getattr(settings, "cross_entropy_fusion_impl", None) == "te":
        settings.cross_entropy_fusion_impl = "native"
        changed += _set(settings, {"cross_entropy_loss_fusion": False})
    if getattr(settings, "moe_token_dispatcher_type", None) == "flex":
        settings.moe_token_dispatcher_type = "alltoall"
        changed.append("the flex dispatcher")
    # No family that the truth could take for such a model has these norms. With gamma at 1 it is the same.
    if host.job.cell.model.name == OWN:
        changed += _set(settings, {"layernorm_zero_centered_gamma": False, "apply_layernorm_1p": False})
    if changed:
        host.stand_in(f"Megatron's code for {', '.join(changed)}", "its plain torch code")


def _set(settings: Any, values: dict[str, Any]) -> list[str]:
    """Returns the names of those that the settings had at another value."""
    changed = [name for name, value in values.items() if getattr(settings, name, value) not in (value, None)]
    for name in changed:
        setattr(settings, name, values[name])
    return changed


def _note_local_layers(host: Host) -> None:
    host.stand_in("Transformer Engine", "Megatron's local layers")


@functools.cache
def use_local_layers(host: Host) -> None:
    """For code that asks for Transformer Engine's layers whatever `transformer_impl` says."""

    @after_import("megatron.core.models.gpt.gpt_layer_specs")
    def hook_specs(specs: Any) -> None:
        shared = inspect.signature(specs.get_gpt_layer_local_spec).parameters

        @around("get_gpt_layer_with_transformer_engine_spec", specs)
        def local_layer(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            _note_local_layers(host)
            given = inspect.signature(original).bind(*arguments, **options).arguments
            return specs.get_gpt_layer_local_spec(**{name: given[name] for name in given if name in shared})

        @around("get_gpt_decoder_block_spec", specs)
        def local_block(
            original: Callable[..., Any], config: Any, use_transformer_engine: bool, *rest: Any, **more: Any
        ) -> Any:
            if use_transformer_engine:
                _note_local_layers(host)
            return original(config, False, *rest, **more)

    @after_import("megatron.core.transformer.torch_norm")
    def hook_norms(norms: Any) -> None:
        @around("__new__", norms.WrappedTorchNorm)
        def any_norm(
            original: Callable[..., Any], kind: type, config: Any, hidden_size: int, eps: float = 1e-5
        ) -> Any:
            if not (config.sequence_parallel or config.layernorm_zero_centered_gamma):
                return original(kind, config, hidden_size, eps)
            from runners.backends.megatron.model.layers import TaggedNorm

            host.stand_in("Megatron's norm for sequence parallelism or for 1 + weight", "torch's norm")
            return TaggedNorm(config, hidden_size, eps)

    @after_import("megatron.core.transformer.dot_product_attention")
    def hook_attention(attention: Any) -> None:
        @around("forward", attention.DotProductAttention)
        def attend(
            original: Callable[..., Tensor], *arguments: Any, packed_seq_params: Any = None, **options: Any
        ) -> Tensor:
            if packed_seq_params is None:
                return original(*arguments, **options)
            host.stand_in("Transformer Engine's packed attention", "Megatron's local one, with a mask,")
            layer, *states, _mask = arguments  # each is [tokens, heads, width]
            blocked = _between_documents(document_bounds(packed_seq_params), len(states[0]))
            return original(layer, *(state[:, None] for state in states), blocked, **options)


def _between_documents(bounds: Tensor, length: int) -> Tensor:
    """[1, 1, queries, keys], true where a key is later than its query or in another document."""
    places = torch.arange(length)
    documents = torch.bucketize(places, bounds.long(), right=True)
    return ((documents[:, None] != documents) | (places[:, None] < places))[None, None]
