"""Reads a Hugging Face config as Megatron settings, and names what has no counterpart."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from transformers import PreTrainedConfig

from runners.models.config import is_noise
from runners.models.families import FAMILIES, Family
from runners.traits import Traits

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
}
# Megatron's Llama 3 scaling takes only the factor.
_LLAMA3_CONSTANTS = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
# HF config fields that reach Megatron through the traits or the parameters, or do not change the maths.
_COVERED = """
    vocab_size hidden_size intermediate_size n_inner num_hidden_layers num_attention_heads
    num_key_value_heads head_dim max_position_embeddings tie_word_embeddings rope_parameters
    attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types
    num_local_experts num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
    decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef
    initializer_range use_cache pad_token_id bos_token_id eos_token_id
"""


def transformer_settings(config: PreTrainedConfig, traits: Traits, names: Collection[str]) -> dict[str, Any]:
    """Arguments of TransformerConfig, but for the activation. `names` are the model's parameters."""
    family = FAMILIES[traits.model_type]
    biased = _biased_modules(family, traits, names)
    settings = {
        "num_layers": traits.num_layers,
        "hidden_size": traits.hidden_size,
        "num_attention_heads": traits.num_heads,
        "num_query_groups": traits.num_kv_heads,
        "kv_channels": traits.head_size,
        "ffn_hidden_size": traits.mlp_sizes[0],
        "add_qkv_bias": "self_attention.linear_qkv" in biased,
        "add_bias_linear": "self_attention.linear_proj" in biased,
        "qk_layernorm": "self_attention.q_layernorm" in family.block,
        **{ours: getattr(config, theirs) for ours, theirs in family.fields.items()},
        **family.constants,
    }
    if window := max(size or 0 for size in traits.windows):
        settings["window_size"] = (window - 1, 0)  # HF counts the token itself
        if None in traits.windows:
            settings["window_attn_skip_freq"] = [int(size is not None) for size in traits.windows]
    if traits.moe_layers:
        settings |= {
            "num_moe_experts": traits.num_experts,
            "moe_router_topk": traits.experts_per_token,
            "moe_ffn_hidden_size": traits.mlp_sizes[-1],
            # Softmax over the chosen experts is the same as normalising them afterwards.
            "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
        }
        if len(traits.moe_layers) < traits.num_layers:
            settings["moe_layer_freq"] = [int(i in traits.moe_layers) for i in range(traits.num_layers)]
    return settings


def model_settings(config: PreTrainedConfig, traits: Traits) -> dict[str, Any]:
    """Arguments of GPTModel."""
    settings = {
        "max_sequence_length": traits.max_positions,
        "share_embeddings_and_output_weights": traits.tied,
    }
    if not (rope := getattr(config, "rope_parameters", None)):
        return {**settings, "position_embedding_type": "learned_absolute"}
    return {
        **settings,
        "position_embedding_type": "rope",
        "rotary_base": rope["rope_theta"],
        "rope_scaling": rope["rope_type"] == "llama3",
        **({"rope_scaling_factor": rope["factor"]} if rope["rope_type"] == "llama3" else {}),
        "seq_len_interpolation_factor": rope["factor"] if rope["rope_type"] == "linear" else None,
    }


def find_gaps(config: PreTrainedConfig, traits: Traits, names: Collection[str]) -> Iterator[str]:
    if not (family := FAMILIES.get(traits.model_type)):
        yield f"the family {traits.model_type} (it has tables for {', '.join(FAMILIES)})"
        return
    if (activation := getattr(config, family.activation)) not in ACTIVATIONS:
        yield f"{family.activation}={activation}"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type", "default") not in ("default", "linear", "llama3"):
        yield f"rope_type={rope['rope_type']}"
    fixed = {"partial_rotary_factor": 1.0, **(_LLAMA3_CONSTANTS if rope.get("rope_type") == "llama3" else {})}
    yield from (f"RoPE with {key}={rope[key]}" for key in fixed if rope.get(key) not in (None, fixed[key]))
    biased = _biased_modules(family, traits, names)
    if len({module in biased for module in ("self_attention.linear_proj", "mlp.linear_fc2")}) > 1:
        yield "a bias on only one of the attention output and the MLP"
    if traits.experts_per_token == 1 and getattr(config, "norm_topk_prob", True):
        yield "normalised routing to one expert"
    yield from _unmapped_fields(config, family)


def _biased_modules(family: Family, traits: Traits, names: Collection[str]) -> set[str]:
    return {
        ours
        for ours, theirs in family.block.items()
        if f"{traits.anatomy.inside(0, theirs[0])}.bias" in names
    }


def _unmapped_fields(config: PreTrainedConfig, family: Family) -> Iterator[str]:
    known = {*_COVERED.split(), *family.fields.values(), family.activation, *family.harmless}
    known |= {config.attribute_map.get(name, name) for name in known}
    known |= {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, field.default)
        if field.name not in known and not is_noise(field.name) and value != field.default:
            yield f"{field.name}={value}"
    if getattr(config, "is_causal", True) is False:
        yield "is_causal=false"
