"""Qwen2-MoE is Qwen2 with Mixtral's experts, and one shared expert behind a gate of its own."""

from runners.backends.megatron.families import mixtral

SHARED_EXPERT = {
    "block": {
        "mlp.shared_experts.linear_fc1": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        "mlp.shared_experts.linear_fc2": ("mlp.shared_expert.down_proj",),
    },
    "tensors": {"mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight"},
    "fields": {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"},
    "constants": {"moe_shared_expert_gate": True},
}
FAMILY = mixtral.FAMILY.but(**SHARED_EXPERT).but(harmless={"qkv_bias"})
