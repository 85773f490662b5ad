"""Megatron's layer spec for a model, with the edits that its family names."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import nn

from runners.backends.megatron import internals
from runners.backends.megatron.model.norms import (
    LatentNorm,
    NormOverHeads,
    NormThenAdd,
    TaggedNorm,
    UncentredNorm,
)

Parts = Any  # a `TransformerLayerSubmodules`


@dataclass(frozen=True)
class Edit:
    spec: Callable[[Parts, TransformerConfig, int], Parts] = lambda parts, _config, _layer: parts
    built: Callable[[nn.Module], None] = lambda _model: None


def local_block_spec(
    config: TransformerConfig, vp_stage: int | None = None, edits: tuple[str, ...] = ()
) -> Any:
    plain = copy.copy(config)
    if "delta_net" in edits:  # Megatron's own spec for those needs Transformer Engine, so the edit adds them
        plain.experimental_attention_variant = None
    spec = get_gpt_decoder_block_spec(plain, False, config.normalization, vp_stage=vp_stage)
    if not (config.sequence_parallel or config.normalization == "RMSNorm"):
        return spec
    changes = [EDITS[name].spec for name in edits]
    # Megatron's local norms cannot run every cell: `WrappedTorchNorm` refuses sequence parallelism and
    # 1 + weight, and `FusedLayerNorm`, which is chosen when Apex is installed, refuses RMSNorm.
    is_refused = config.sequence_parallel or config.layernorm_zero_centered_gamma
    if is_refused or spec.layer_norm.__name__ != "WrappedTorchNorm":
        spec.layer_norm = TaggedNorm
        changes.insert(0, _tagged_norms)
    first = get_transformer_layer_offset(config, vp_stage)
    for index, layer_spec in enumerate(spec.layer_specs):
        parts = layer_spec.submodules
        for change in changes:
            parts = change(parts, config, first + index)
        spec.layer_specs[index] = replace(layer_spec, submodules=parts)  # layers of one kind share their spec
    return spec


def edit_model(model: nn.Module, edits: tuple[str, ...]) -> None:
    for name in edits:
        EDITS[name].built(model)


def _in_attention(parts: Parts, **modules: Any) -> Parts:
    attention = parts.self_attention
    attention = replace(attention, submodules=replace(attention.submodules, **modules))
    return replace(parts, self_attention=attention)


def _tagged_norms(parts: Parts, config: TransformerConfig, _layer: int) -> Parts:
    parts = replace(parts, input_layernorm=TaggedNorm, pre_mlp_layernorm=TaggedNorm)
    if config.qk_layernorm and not config.multi_latent_attention:
        return _in_attention(parts, q_layernorm=TaggedNorm, k_layernorm=TaggedNorm)
    return parts


class LatentDotProductAttention(DotProductAttention):
    """The latent attention passes two widths that only Transformer Engine's kernel takes."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def _latent_attention(parts: Parts, config: TransformerConfig, _layer: int) -> Parts:
    internals.prepare_latent_attention()
    if not config.q_lora_rank:
        attention = replace(parts.self_attention, module=internals.LatentAttentionAsSpecified)
        parts = replace(parts, self_attention=attention)
    return _in_attention(
        parts, core_attention=LatentDotProductAttention, q_layernorm=LatentNorm, kv_layernorm=LatentNorm
    )


def _delta_net(parts: Parts, config: TransformerConfig, layer: int) -> Parts:
    if not config.linear_attention_freq[layer]:
        return parts
    module = internals.delta_net_module()
    inner = module.GatedDeltaNetSubmodules(
        in_proj=ColumnParallelLinear, out_norm=UncentredNorm, out_proj=RowParallelLinear
    )
    return replace(parts, self_attention=ModuleSpec(module.GatedDeltaNet, submodules=inner))


def _post_norms(parts: Parts, config: TransformerConfig, _layer: int) -> Parts:
    add = ModuleSpec(NormThenAdd, params={"config": config})
    return replace(parts, self_attn_bda=add, mlp_bda=add)


def _no_pre_norms(parts: Parts, _config: TransformerConfig, _layer: int) -> Parts:
    return replace(parts, input_layernorm=IdentityOp, pre_mlp_layernorm=IdentityOp)


def _wide_qk_norms(parts: Parts, config: TransformerConfig, _layer: int) -> Parts:
    counts = {"q_layernorm": config.num_attention_heads, "k_layernorm": config.num_query_groups}
    norms = {name: ModuleSpec(NormOverHeads, params={"num_heads": count}) for name, count in counts.items()}
    return _in_attention(parts, **norms)


def _scale_embedding(model: nn.Module) -> None:
    if model.pre_process:
        # The scale is rounded to the dtype, as Gemma was trained.
        scale = torch.tensor(model.config.hidden_size**0.5, dtype=model.config.params_dtype).item()
        model.embedding.word_embeddings.register_forward_hook(lambda _module, _args, output: output * scale)


def _copy_expert_outputs(model: nn.Module) -> None:
    """An expert adds its bias in place, which autograd forbids on the output of Megatron's linear layer."""
    for name, module in model.named_modules():
        if "local_experts" in name and name.endswith("linear_fc2"):
            module.register_forward_hook(lambda _module, _args, output: (output[0].clone(), output[1]))


EDITS = {
    "latent_attention": Edit(_latent_attention),
    "delta_net": Edit(_delta_net),
    "post_norms": Edit(_post_norms),
    "no_pre_norms": Edit(_no_pre_norms),
    "wide_qk_norms": Edit(_wide_qk_norms),
    "scaled_embedding": Edit(built=_scale_embedding),
    "expert_biases": Edit(built=_copy_expert_outputs),
}
