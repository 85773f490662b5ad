"""Megatron's local layer spec, with a family's edits and the norms that only Transformer Engine has."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from runners.backends.megatron import internals
from runners.backends.megatron.model.hybrid import hybrid_model

Parts = Any  # a `TransformerLayerSubmodules`


class TaggedNorm:
    """Builds torch's own norm, with the `sequence_parallel` attribute set on its parameters.

    Under sequence parallelism, `finalize_model_grads` sums such parameters' gradients over tp.
    """

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> nn.Module:
        norm = cls.norm_class(config)(hidden_size, eps=eps)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    @staticmethod
    def norm_class(config: TransformerConfig) -> Any:
        if not config.layernorm_zero_centered_gamma:
            return getattr(nn, config.normalization)
        assert config.normalization == "RMSNorm", "only RMSNorm takes layernorm_zero_centered_gamma here"
        return _OnePlusWeight


class _OnePlusWeight(nn.RMSNorm):
    def forward(self, values: Tensor) -> Tensor:
        # In 16 bits, 1 + weight would round most of a small weight away.
        normed = F.rms_norm(values.float(), self.normalized_shape, 1 + self.weight.float(), self.eps)
        return normed.type_as(values)


class UncentredNorm(TaggedNorm):
    """The delta net's output norm has a plain weight, though the model's other norms add 1 to theirs."""

    @staticmethod
    def norm_class(config: TransformerConfig) -> Any:
        return nn.RMSNorm


class LatentNorm(TaggedNorm):
    """Hugging Face fixes the epsilon of the latent attention's norms, whatever the config says."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, **_: Any) -> nn.Module:
        return super().__new__(cls, config, hidden_size, 1e-6)


class NormOverHeads(nn.RMSNorm):
    def __init__(self, num_heads: int, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(num_heads * hidden_size, eps)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.flatten(-2)).view(values.shape)


class NormThenAdd(nn.Module):
    """Takes the place of `get_bias_dropout_add`, and normalises a part's output before that adds it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.norm: Any = TaggedNorm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        def add(output: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> torch.Tensor:
            values, bias = output
            normed = self.norm(values if bias is None else values + bias)
            return get_bias_dropout_add(training, fused)((normed, None), residual, dropout)

        return add


@dataclass(frozen=True)
class Edit:
    spec: Callable[[Parts, TransformerConfig, int], Parts] = lambda parts, _config, _layer: parts
    built: Callable[[nn.Module], None] = lambda _model: None
    model: Callable[..., nn.Module] | None = None  # takes the place of GPTModel


def model_class(edits: tuple[str, ...]) -> Callable[..., nn.Module]:
    return next(filter(None, (EDITS[name].model for name in edits)), GPTModel)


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
    "mamba_stack": Edit(model=hybrid_model),
    "post_norms": Edit(_post_norms),
    "no_pre_norms": Edit(_no_pre_norms),
    "wide_qk_norms": Edit(_wide_qk_norms),
    "scaled_embedding": Edit(built=_scale_embedding),
    "expert_biases": Edit(built=_copy_expert_outputs),
}
