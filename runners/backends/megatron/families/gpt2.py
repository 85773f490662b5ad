"""GPT-2: LayerNorm, learned positions, and matrices that are stored transposed."""

from runners.backends.megatron.families.family import Family

FAMILY = Family(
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
)
