"""DeepSeek-V3 is V2 with sigmoid scores, and a bias that counts only in choosing the experts."""

from collections.abc import Iterator

from runners.backends.megatron.families import deepseek_v2
from runners.backends.megatron.families.family import Values


def _gaps(values: Values) -> Iterator[str]:
    yield from deepseek_v2.group_gaps(values, 2)
    if not values["norm_topk_prob"] and values["num_experts_per_tok"] > 1:
        yield "sigmoid scores that are not normalised"


ROUTED = deepseek_v2.WITH_SHARED_EXPERTS.but(
    tensors={"mlp.router.expert_bias": "mlp.gate.e_score_correction_bias"},
    constants={
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": 0.0,  # HF's training leaves the bias as it is
    },
    gaps=_gaps,
    harmless={"num_mtp_layers"},  # HF does not build those layers
)
FAMILY = ROUTED.but(**deepseek_v2.LATENT_ATTENTION)
