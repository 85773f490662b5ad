"""The planted faults: the cell that shows each, and the check and place that must name it first."""

from typing import NamedTuple


class Fault(NamedTuple):
    backend: str  # a file in proofs/conf/backend/
    check: str
    where: str  # a glob; "" for a fault that has no one place, such as the batch's loss
    model: str = "qwen2"
    layout: str = "single"
    input: str = "random"
    only_in_16_bits: bool = False


_ATTENTION = "model.layers.0.self_attn"
_ROUTER_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
FAULTS = (
    Fault("rope_theta", "layers", _ATTENTION),
    Fault("rope_scaling", "layers", _ATTENTION, "llama"),
    Fault("rounded_inv_freq", "layers", _ATTENTION, "wide_heads", input="long", only_in_16_bits=True),
    Fault("norm_epsilon", "layers", _ATTENTION),
    Fault("wide_window", "layers", _ATTENTION, "mistral"),
    Fault("early_softmax", "layers", "model.layers.0.mlp", "mixtral"),
    Fault("erf_gelu", "layers", "transformer.h.0.mlp", "gpt2"),
    Fault("no_qkv_bias", "weights", f"{_ATTENTION}.q_proj.bias"),
    Fault("stacked_qkv", "layers", _ATTENTION),
    Fault("gate_up_block", "weights", "model.layers.0.mlp.gate_proj.weight", layout="tp2"),
    Fault("local_experts", "weights", "model.layers.0.mlp.experts.gate_up_proj", "mixtral", "dp2_ep2"),
    Fault("layer_numbers", "weights", "model.layers.1.self_attn.q_proj.weight", layout="pp2_vp2"),
    Fault("local_positions", "layers", _ATTENTION, layout="cp2_zero1", input="one_document"),
    Fault("leaky_packing", "layers", _ATTENTION, input="packed"),
    Fault("padded_vocabulary", "loss", "lm_head", layout="tp2"),
    Fault("mean_of_means", "loss", ""),
    Fault("shard_counts", "loss", "", layout="cp2_zero1", input="one_document"),
    Fault("untied_gradients", "grads", "transformer.wte.weight", "gpt2", "pp2"),
    Fault("unsummed_norms", "grads", "*norm.weight", layout="tp2_sp"),
    Fault("stale_gradients", "step", "*"),  # every parameter is wrong alike
    Fault("rounded_router_bias", "weights", _ROUTER_BIAS, "biased_router", only_in_16_bits=True),
    Fault("lost_router_bias", "weights", _ROUTER_BIAS, "biased_router"),
    Fault("one_column", "logits", "lm_head"),
    Fault("unsplit", "logits", "model.layers", layout="tp2"),
    Fault("computes_in_fp32", "logits", "", only_in_16_bits=True),
    Fault("no_balancing", "grads", "*.mlp.gate.weight", "balanced_experts"),
    Fault("no_masters", "step", "*", only_in_16_bits=True),
    Fault("stale_export", "step", "*"),
    Fault("stale_masters", "reload", "*", only_in_16_bits=True),
    Fault("restarted_schedule", "reload", "*"),
    Fault("yarn_scale", "layers", _ATTENTION, "gpt_oss"),
    Fault("latent_scale", "layers", _ATTENTION, "deepseek_v3"),
    Fault("no_groups", "layers", "model.layers.1.mlp.gate", "deepseek_v3"),
    Fault("ungated_shared_expert", "layers", "model.layers.0.mlp", "qwen2_moe"),
    Fault("no_sinks", "layers", _ATTENTION, "gpt_oss"),
    Fault("no_clamp", "layers", "model.layers.0.mlp", "gpt_oss"),
    Fault("reversed_convolution", "layers", "model.layers.0.linear_attn", "qwen3_5"),
    Fault("plain_norm_weight", "layers", _ATTENTION, "gemma3_text"),
)
