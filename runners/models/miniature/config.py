"""Shrinks a model's config to a miniature's. Each trait stays, at a size where it affects the output."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from runners.errors import Untestable
from runners.models.hf.config import build_empty, config_of_class, plain_fields
from runners.models.miniature import config_names as names
from runners.models.miniature.layers import keep_layers, layer_structures
from runners.traits import Traits

NUM_HEADS = NUM_EXPERTS = 8  # enough for 8 ranks along any axis
HIDDEN_SIZE = 64
MLP_SIZE = 96
VOCAB_SIZE = 257  # holds every byte, and is odd so that tensor parallelism must pad it
WINDOW = 8  # shorter than every shipped input, so that the window really masks tokens
MAX_PARAMETERS = 100_000_000
_WIDEST_DERIVED_HEAD = 64  # where the hidden size must be the heads times their size

# A field takes the value of the first pattern that matches its name, if that makes it smaller.
_LIMITS: dict[str, float] = {
    "(unpadded_|output_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    "ngram_vocab_size_base|encoder_hash_byte_group_vocab": VOCAB_SIZE,
    "moe_intermediate_size|expert_ffn_hidden_size": 32,
    r"\w*intermediate_size\w*|n_inner|d_inner|dff|dim_ff|(decoder_)?ffn_(dim|hidden_size)": MLP_SIZE,
    "q_lora_rank": 48,
    r"\w+_(low)?rank|hc_lowrank|hidden_size_per_layer_input|moe_latent_size|router_hidden_size": 32,
    "linear_(key_|value_)?head_dim": 32,
    "(ssm_)?state_size|mamba_d_state": 16,
    "n_groups|mamba_n_?groups|o_groups|n_shared_experts|num_shared_experts|index_num_heads": 2,
    "zero_expert_num|index_n_heads|indexer_n_heads|split_ngram_parts": 4,
    # Each of these is then crossed several times within a row.
    "sliding_window(_size)?|(attention_)?window_size|local_attention|(attention_|mamba_)?chunk_size|block_size"
    "|floor_scale|log_scaling_n_floor": WINDOW,
    # A miniature's activations are about 1, so the real values would never be reached.
    r"\w*swiglu_limit\w*|clip_qkv|\w*soft_?cap(ping)?": 2.0,
}
_OF_THE_TOKENIZER = r"(unpadded_|output_)?vocab_size(_per_layer_input)?|\w+_token_id"
# The config computes these from others, unless it is given them.
_DERIVED = ("qk_head_dim", "attention_head_dim", "mamba_headdim", "quantization_config")
# Positions then pass the original length. The rotations are counted over that length, so they shrink too.
_YARN = {"original_max_position_embeddings": WINDOW, "beta_fast": 0.5, "beta_slow": 0.05}


def shrunk_configs(
    config: PreTrainedConfig, traits: Traits, trust_remote_code: bool, keeps_vocabulary: bool = False
) -> Iterator[dict[str, Any]]:
    """The configs to try: a narrow one with the model's own head size, then one as wide as all its heads."""
    full = {name: value for name, value in plain_fields(config).items() if name not in _DERIVED}
    fields = _shrink_sizes(full | keep_layers(full, traits), traits)
    fields |= _experts(full, traits) | _linear_heads(full)
    if keeps_vocabulary:
        fields |= {name: value for name, value in full.items() if re.fullmatch(_OF_THE_TOKENIZER, name)}
    if "n_inner" in fields:
        fields["n_inner"] = MLP_SIZE  # if it is empty, it follows the hidden size
    if fields.get("rope_parameters"):
        fields["rope_parameters"] = _shrink_rope(fields["rope_parameters"], traits)
    if traits.tied and fields.get("final_logit_softcapping"):
        fields["final_logit_softcapping"] = 0.5  # a tied head's logits are small
    narrow = _with_hidden_size(fields, traits, HIDDEN_SIZE)
    if traits.config.get("head_dim") or traits.num_heads == 1:
        yield narrow
    else:
        narrow["head_dim"] = traits.head_size
        if _reads_head_size(config, narrow, traits, trust_remote_code):
            yield narrow
    head_size = min(traits.head_size, _WIDEST_DERIVED_HEAD)
    if fields.get("rotary_dim"):
        fields["rotary_dim"] = fields["rotary_dim"] * head_size // traits.head_size
    if fields.get("head_dim"):
        fields["head_dim"] = head_size
    yield _with_hidden_size(fields, traits, NUM_HEADS * head_size)


def require_faithful(small: Traits, full: Traits) -> None:
    """Refuses a miniature that is too large to run, or that lacks a kind of layer of the full model."""
    if small.num_parameters > MAX_PARAMETERS:
        name = max(small.parameters.shapes, key=lambda name: math.prod(small.parameters[name].shape))
        raise Untestable(f"it would have {small.num_parameters:,} parameters, since {name} does not shrink")
    lost = set().union(*layer_structures(full)) - set().union(*layer_structures(small))
    # A list within a block, as of experts, may get shorter.
    lost = {name for name in lost if not re.search(r"\.\d", name)}
    if lost:
        raise Untestable(f"it would lose the layers that have {min(lost)}")


def _shrink_sizes(fields: Mapping[str, Any], traits: Traits) -> dict[str, Any]:
    return {name: _shrink(name, value, fields, traits) for name, value in fields.items()}


def _shrink(name: str, value: Any, section: Mapping[str, Any], traits: Traits) -> Any:
    if isinstance(value, dict):
        return value if name == "rope_parameters" else _shrink_sizes(value, traits)
    if isinstance(value, list):
        return [_shrink(name, item, section, traits) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if re.fullmatch("(pad|bos|eos)_token_id", name):
        return 0
    if re.fullmatch(names.HEADS, name):
        return NUM_HEADS
    if re.fullmatch(names.KV_HEADS, name):
        # Multi-query, multi-head and grouped attention each stay what they are.
        if int(value) == 1:
            return 1
        num_heads = names.first_among(section, names.HEADS) or traits.num_heads
        return NUM_HEADS if int(value) == num_heads else NUM_HEADS // 2
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), value)
    return type(value)(limit) if value > limit or "vocab" in name else value


def _experts(fields: Mapping[str, Any], traits: Traits) -> dict[str, int]:
    if not traits.moe_layers:
        return {}
    sizes = {
        names.EXPERTS: NUM_EXPERTS,
        names.EXPERTS_PER_TOKEN: min(traits.experts_per_token, NUM_EXPERTS // 2),
    }
    num_groups = names.first_among(fields, names.EXPERT_GROUPS)
    if num_groups > 1:
        # Groups of four, so that the experts within the chosen groups still compete.
        kept = 2 if traits.groups_per_token < num_groups else 4
        sizes |= {names.EXPERTS: 2 * NUM_EXPERTS, names.EXPERT_GROUPS: 4, "topk_group": kept}
    return _by_name(fields, sizes)


def _by_name(fields: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes` maps patterns to sizes. Returns the size of each field whose name matches one."""
    return {name: size for pattern, size in sizes.items() for name in fields if re.fullmatch(pattern, name)}


def _linear_heads(fields: Mapping[str, Any]) -> dict[str, int]:
    is_grouped = fields.get("linear_num_key_heads") != fields.get("linear_num_value_heads")
    key_heads = NUM_HEADS // 2 if is_grouped else NUM_HEADS
    return _by_name(fields, {"linear_num_(value_)?heads": NUM_HEADS, "linear_num_key_heads": key_heads})


def _shrink_rope(rope: dict[str, Any], traits: Traits) -> dict[str, Any]:
    if rope.get("rope_type") == "yarn":
        factor = rope.get("factor") or traits.max_positions / rope["original_max_position_embeddings"]
        return {**rope, **_YARN, "factor": factor}
    # A model may have one section for each kind of layer.
    return {key: _shrink_rope(item, traits) if isinstance(item, dict) else item for key, item in rope.items()}


def _with_hidden_size(fields: Mapping[str, Any], traits: Traits, size: int) -> dict[str, Any]:
    """Sets the hidden size, and with it each width that must stay in proportion."""
    follows = f"{names.HIDDEN}|embedding_dim|(word_embed_proj|ple_embed)_dim|lru_width|attention_hidden_size"
    widths = {
        name: value * size // traits.hidden_size
        for name, value in fields.items()
        if re.fullmatch(follows, name) and value
    }
    # Mamba's heads share out its inner width.
    inner = size * (fields.get("mamba_expand") or fields.get("expand") or 2)
    mamba = {
        "mamba_n_heads|mamba_num_heads": NUM_HEADS,
        "mamba_d_head|mamba_head_dim": inner // NUM_HEADS,
        "mamba_d_ssm": inner,
    }
    if "expand" in fields:  # a pure Mamba model, whose fields have no prefix
        mamba |= {"head_dim": inner // NUM_HEADS, "intermediate_size": inner}
    return {**fields, **widths, **_by_name(fields, mamba)}


def _reads_head_size(
    config: PreTrainedConfig, fields: dict[str, Any], traits: Traits, trust_remote_code: bool
) -> bool:
    """Whether the attention takes its head size from `head_dim`, though the config has no such field."""
    try:
        with torch.device("meta"):
            model = build_empty(config_of_class(type(config), fields, config.name_or_path), trust_remote_code)
    except Exception:  # head_dim is a property, or must match the hidden size
        return False
    blocks = model.get_submodule(traits.anatomy.blocks)
    attentions = [module for module in blocks.modules() if "Attention" in type(module).__name__]
    sizes = {getattr(attention, "head_dim", None) for attention in attentions}
    return not sizes or sizes - {None} == {traits.head_size}
