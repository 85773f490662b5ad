"""How each model family maps onto Megatron's GPTModel. Adding a family is adding a table here."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    # TransformerConfig field: the HF config field that it takes. Sizes, windows, RoPE, biases and
    # experts are not listed: they follow from the model's traits and parameters.
    fields: dict[str, str]
    # TransformerConfig fields that the family fixes.
    constants: dict[str, Any]
    # The HF config field that names the activation.
    activation: str
    # Megatron module, as its checkpoints name it: HF's modules, whose rows it stacks.
    outer: dict[str, tuple[str, ...]]
    block: dict[str, tuple[str, ...]]
    # HF config fields that need no mapping. Any other field that is off its default is a gap.
    harmless: frozenset[str] = field(default_factory=frozenset)
    transposed: bool = False  # the blocks' matrices are stored [in, out]


_LLAMA = Family(
    fields={"layernorm_epsilon": "rms_norm_eps"},
    constants={"normalization": "RMSNorm", "gated_linear_unit": True},
    activation="hidden_act",
    outer={
        "embedding.word_embeddings": ("model.embed_tokens",),
        "decoder.final_layernorm": ("model.norm",),
        "output_layer": ("lm_head",),
    },
    block={
        "input_layernorm": ("input_layernorm",),
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.linear_proj": ("self_attn.o_proj",),
        "pre_mlp_layernorm": ("post_attention_layernorm",),
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": ("mlp.down_proj",),
    },
    harmless=frozenset({"pretraining_tp"}),
)
_QK_NORM = {
    "self_attention.q_layernorm": ("self_attn.q_norm",),
    "self_attention.k_layernorm": ("self_attn.k_norm",),
}
# HF keeps all experts in one parameter, so these are parameter names.
_EXPERTS = {
    "mlp.router": ("mlp.gate",),
    "mlp.experts.experts.linear_fc1": ("mlp.experts.gate_up_proj",),
    "mlp.experts.experts.linear_fc2": ("mlp.experts.down_proj",),
}

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": replace(_LLAMA, block=_LLAMA.block | _QK_NORM),
    "mixtral": replace(_LLAMA, block=_LLAMA.block | _EXPERTS),
    "qwen3_moe": replace(_LLAMA, block=_LLAMA.block | _QK_NORM | _EXPERTS),
    "gpt2": Family(
        fields={"layernorm_epsilon": "layer_norm_epsilon"},
        constants={"normalization": "LayerNorm"},
        activation="activation_function",
        outer={
            "embedding.word_embeddings": ("transformer.wte",),
            "embedding.position_embeddings": ("transformer.wpe",),
            "decoder.final_layernorm": ("transformer.ln_f",),
            "output_layer": ("lm_head",),
        },
        block={
            "input_layernorm": ("ln_1",),
            "self_attention.linear_qkv": ("attn.c_attn",),
            "self_attention.linear_proj": ("attn.c_proj",),
            "pre_mlp_layernorm": ("ln_2",),
            "mlp.linear_fc1": ("mlp.c_fc",),
            "mlp.linear_fc2": ("mlp.c_proj",),
        },
        harmless=frozenset(
            {"summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"}
            | {"reorder_and_upcast_attn"}  # changes only the rounding
        ),
        transposed=True,
    ),
}
