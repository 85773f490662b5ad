"""Mixtral is Llama with a router and experts in place of the MLP."""

from runners.backends.megatron.families import llama

# HF keeps all experts in one parameter, so these are parameter names.
EXPERTS = {
    "mlp.router": ("mlp.gate",),
    "mlp.experts.experts.linear_fc1": ("mlp.experts.gate_up_proj",),
    "mlp.experts.experts.linear_fc2": ("mlp.experts.down_proj",),
}
FAMILY = llama.FAMILY.but(block=EXPERTS)
