"""Gemma 3: a norm of 1 + weight before and after each part, a scaled embedding, and RoPE by kind of layer."""

from runners.backends.megatron.families import qwen3

POST_NORMS = {
    "self_attn_bda.norm": ("post_attention_layernorm",),
    "mlp_bda.norm": ("post_feedforward_layernorm",),
}
FAMILY = qwen3.FAMILY.but(
    block={**POST_NORMS, "pre_mlp_layernorm": ("pre_feedforward_layernorm",)},
    activation="hidden_activation",
    constants={"layernorm_zero_centered_gamma": True},
    computed=lambda values: {"softmax_scale": values["query_pre_attn_scalar"] ** -0.5},
    harmless={"query_pre_attn_scalar"},
    edits=("post_norms", "scaled_embedding"),
)
