"""DeepSeek-V2: latent attention, and experts beside shared ones, chosen by a softmax."""

from collections.abc import Iterator
from typing import Any

from runners.backends.megatron.families import mixtral
from runners.backends.megatron.families.family import Values

LATENT_ATTENTION: dict[str, Any] = {
    "block": {
        "self_attention.linear_q_proj": ("self_attn.q_proj",),
        "self_attention.linear_q_down_proj": ("self_attn.q_a_proj",),
        "self_attention.q_layernorm": ("self_attn.q_a_layernorm",),
        "self_attention.linear_q_up_proj": ("self_attn.q_b_proj",),
        "self_attention.linear_kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
        "self_attention.kv_layernorm": ("self_attn.kv_a_layernorm",),
        "self_attention.linear_kv_up_proj": ("self_attn.kv_b_proj",),
    },
    "fields": {
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
        "kv_channels": "v_head_dim",  # the local attention kernel sizes its output by this
    },
    "constants": {"multi_latent_attention": True, "qk_layernorm": True},
    "edits": ("latent_attention",),
}


def expert_settings(values: Values) -> dict[str, Any]:
    """The shared experts are one wide MLP. Groups count only if some are ruled out."""
    settings = {
        "moe_shared_expert_intermediate_size": values["moe_intermediate_size"] * values["n_shared_experts"]
    }
    if limits_groups(values):
        settings["moe_router_num_groups"] = values["n_group"]
        settings["moe_router_group_topk"] = values["topk_group"]
    return settings


def limits_groups(values: Values) -> bool:
    return values.get("topk_method") != "greedy" and (values["topk_group"] or 1) < (values["n_group"] or 1)


def group_gaps(values: Values, experts_that_score: int) -> Iterator[str]:
    """Megatron scores a group by as many of its best experts as a token takes from each group on average."""
    if not limits_groups(values):
        return
    its = values["num_experts_per_tok"] // values["topk_group"]
    if its != experts_that_score:
        yield f"groups that are scored by their best {experts_that_score} experts (it would take {its})"


# HF's router computes in fp32.
WITH_SHARED_EXPERTS = mixtral.FAMILY.but(
    block={
        "mlp.shared_experts.linear_fc1": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        "mlp.shared_experts.linear_fc2": ("mlp.shared_experts.down_proj",),
    },
    fields={"moe_router_topk_scaling_factor": "routed_scaling_factor"},
    constants={"moe_router_dtype": "fp32"},
    computed=expert_settings,
    harmless={"n_routed_experts", "n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"},
)
FAMILY = WITH_SHARED_EXPERTS.but(**LATENT_ATTENTION).but(
    constants={"moe_router_pre_softmax": True},  # HF's router ignores norm_topk_prob
    gaps=lambda values: group_gaps(values, 1),
    harmless={"topk_method"},
)
