"""Reads a Hugging Face config as Megatron's settings, and names what GPTModel cannot express."""

from collections.abc import Iterator
from typing import Any

from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.families.family import Family
from runners.backends.megatron.settings import rope
from runners.obstacles import Unjudged
from runners.traits import Traits

# The modules that write into the residual stream. One switch gives them all a bias.
OUTPUTS = ("self_attention.linear_proj", "mlp.linear_fc2", "mlp.experts.experts.linear_fc2")
# Maps Hugging Face's activation names to the keys of `ACTIVATION_FUNCTIONS` in model/config.py.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared_relu",
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
}
# HF config fields that reach Megatron through the traits or the parameters, or do not change the maths.
_COVERED = """
    vocab_size hidden_size intermediate_size n_inner num_hidden_layers num_attention_heads
    num_key_value_heads head_dim max_position_embeddings tie_word_embeddings rope_parameters
    attention_bias mlp_bias sliding_window use_sliding_window max_window_layers layer_types
    num_local_experts num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
    decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef
    initializer_range use_cache pad_token_id bos_token_id eos_token_id
""".split()  # noqa: SIM905 (a list literal would take thirty lines)


def needed_fields(traits: Traits) -> dict[str, Any]:
    """Every field of Megatron's that the model determines, with the activation function by its name."""
    return (
        transformer_settings(traits) | model_settings(traits) | {"activation_func": activation_name(traits)}
    )


def activation_name(traits: Traits) -> str:
    family = FAMILIES[traits.model_type]
    return family.constants.get("activation_func") or ACTIVATIONS[traits.config.values[family.activation]]


def transformer_settings(traits: Traits) -> dict[str, Any]:
    """The arguments of `TransformerConfig` that describe the model, except for the activation function."""
    family = FAMILIES[traits.model_type]
    values = traits.config.values
    biased = biases(family, traits)
    settings = {
        "num_layers": traits.num_layers,
        "hidden_size": traits.hidden_size,
        "num_attention_heads": traits.num_heads,
        "num_query_groups": traits.num_kv_heads,
        "kv_channels": traits.head_size,
        "ffn_hidden_size": traits.mlp_sizes[0],
        "add_qkv_bias": biased.get("self_attention.linear_qkv", False),
        "add_bias_linear": any(biased.get(name) for name in OUTPUTS),
        "qk_layernorm": "self_attention.q_layernorm" in biased,
        **_window_settings(traits),
        **_expert_settings(traits),
        **{ours: values[theirs] for ours, theirs in family.fields.items()},
        **family.constants,
        **family.computed(values),
    }
    if is_latent(traits):
        own = rope.main_rope(traits)
        settings["rotary_base"] = own["rope_theta"]
        settings["rope_type"] = "yarn" if own["rope_type"] == "yarn" else "rope"
        settings |= {"mscale_all_dim": 0.0, **rope.yarn_settings(own, traits, is_latent=True)}
    return {
        name: value for name, value in settings.items() if traits.moe_layers or not name.startswith("moe_")
    }


def _window_settings(traits: Traits) -> dict[str, Any]:
    window = max(size or 0 for size in traits.windows)
    if not window:
        return {}
    # HF's window includes the current token, whereas Megatron counts only the tokens before it.
    settings: dict[str, Any] = {"window_size": (window - 1, 0)}
    if None in traits.windows:
        settings["window_attn_skip_freq"] = [int(size is not None) for size in traits.windows]
    return settings


def _expert_settings(traits: Traits) -> dict[str, Any]:
    if not traits.moe_layers:
        return {}
    settings: dict[str, Any] = {
        "num_moe_experts": traits.num_experts,
        "moe_router_topk": traits.experts_per_token,
        "moe_ffn_hidden_size": traits.mlp_sizes[-1],
        # HF's `norm_topk_prob` renormalises the chosen experts' probabilities. That equals a softmax
        # taken after the top-k, which is what Megatron does when `moe_router_pre_softmax` is off.
        "moe_router_pre_softmax": not traits.config.values.get("norm_topk_prob", True),
    }
    if len(traits.moe_layers) < traits.num_layers:
        settings["moe_layer_freq"] = [int(i in traits.moe_layers) for i in range(traits.num_layers)]
    return settings


def model_settings(traits: Traits) -> dict[str, Any]:
    """Arguments of GPTModel."""
    settings = {
        "max_sequence_length": traits.max_positions,
        "share_embeddings_and_output_weights": traits.tied,
        **rope.gpt_model_arguments(rope.main_rope(traits), traits),
        **FAMILIES[traits.model_type].model_arguments(traits.config.values),
    }
    # The latent attention has a rotary embedding of its own. Under `yarn`, GPTModel would pass it another.
    return settings | ({"position_embedding_type": "rope"} if is_latent(traits) else {})


def is_latent(traits: Traits) -> bool:
    return "multi_latent_attention" in FAMILIES[traits.model_type].constants


def is_hybrid(traits: Traits) -> bool:
    """Whether it is Megatron's `MambaModel`, and no GPTModel."""
    return traits.model_type in FAMILIES and "is_hybrid_model" in FAMILIES[traits.model_type].constants


def expert_tp(traits: Traits, tp: int) -> int:
    """How many ranks each expert is split over. Megatron refuses to split experts that have biases."""
    return 1 if traits.moe_layers and transformer_settings(traits)["add_bias_linear"] else tp


def biases(family: Family, traits: Traits) -> dict[str, bool]:
    """For each of the family's modules that some block of the model has, whether it has a bias."""
    present = {parameter.local_name for parameter in traits.parameters.parameters.values()}
    return {
        ours: f"{theirs[0]}.bias" in present or family.tensors.get(f"{ours}.bias") in present
        for ours, theirs in family.block.items()
        if present & {theirs[0], f"{theirs[0]}.weight"}
    }


def find_gaps(traits: Traits) -> Iterator[str]:
    """What Megatron lacks comes first. The rest, which only matrix's tables lack, is `Unjudged`."""
    if not (family := FAMILIES.get(traits.model_type)):
        yield Unjudged(f"the family {traits.model_type} (docs/models.md lists those that have a table)")
        return
    values = traits.config.values
    yield from rope.rope_gaps(traits, is_latent(traits))
    biased = biases(family, traits)
    if len({biased[module] for module in OUTPUTS if module in biased}) > 1:
        yield "a bias on only one of the attention output and the MLP"
    if traits.experts_per_token == 1 and values.get("norm_topk_prob", True):
        yield "normalised routing to one expert"
    if is_latent(traits) and traits.num_kv_heads != traits.num_heads:
        yield "a latent attention with fewer KV heads than heads"
    yield from family.gaps(values)
    if "activation_func" not in family.constants and values.get(family.activation) not in ACTIVATIONS:
        yield Unjudged(f"{family.activation}={values.get(family.activation)}")
    known = {*_COVERED, *family.fields.values(), family.activation, *family.harmless}
    known |= {stored for alias, stored in traits.config.aliases.items() if alias in known}
    yield from (Unjudged(f"{name}={values.get(name)}") for name in traits.config.changed if name not in known)
    if values.get("is_causal") is False:
        yield Unjudged("is_causal=false")
