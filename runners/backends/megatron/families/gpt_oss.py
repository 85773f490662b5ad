"""gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from runners.backends.megatron.families import mixtral

FAMILY = mixtral.FAMILY.but(
    block={"mlp.router": ("mlp.router",)},
    tensors={
        "self_attention.core_attention.softmax_offset": "self_attn.sinks",
        "mlp.experts.experts.linear_fc1.bias": "mlp.experts.gate_up_proj_bias",
        "mlp.experts.experts.linear_fc2.bias": "mlp.experts.down_proj_bias",
    },
    fields={"activation_func_clamp_value": "swiglu_limit"},
    constants={"softmax_type": "learnable", "activation_func": "quick_gelu", "glu_linear_offset": 1.0},
    alternates_gate_and_up=True,
    edits=("expert_biases",),
)
