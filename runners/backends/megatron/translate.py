"""Reads a Hugging Face config as Megatron settings."""

from typing import Any

from transformers import PreTrainedConfig

from runners.backends.megatron.gaps import biased_modules
from runners.models.families import FAMILIES
from runners.traits import Traits


def transformer_settings(config: PreTrainedConfig, traits: Traits) -> dict[str, Any]:
    """The arguments of `TransformerConfig` that describe the model, except for the activation function."""
    family = FAMILIES[traits.model_type]
    biased = biased_modules(family, traits)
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
        # HF's window includes the current token, whereas Megatron counts only the tokens before it.
        settings["window_size"] = (window - 1, 0)
        if None in traits.windows:
            settings["window_attn_skip_freq"] = [int(size is not None) for size in traits.windows]
    if traits.moe_layers:
        settings |= {
            "num_moe_experts": traits.num_experts,
            "moe_router_topk": traits.experts_per_token,
            "moe_ffn_hidden_size": traits.mlp_sizes[-1],
            # HF's `norm_topk_prob` renormalises the chosen experts' probabilities. That equals a softmax
            # taken after the top-k, which is what Megatron does when `moe_router_pre_softmax` is off.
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
