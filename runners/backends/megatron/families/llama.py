"""Llama: RMSNorm, RoPE and a gated MLP."""

from runners.backends.megatron.families.family import Family

FAMILY = Family(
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
