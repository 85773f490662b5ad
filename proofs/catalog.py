"""The planted faults: the cell that shows each, and the check and place that must name it first."""

from typing import NamedTuple


class Fault(NamedTuple):
    backend: str  # a file in proofs/conf/backend/
    check: str
    where: str  # a glob; "" for the batch's scalar loss
    model: str = "qwen2"
    layout: str = "single"
    input: str = "random"


_ATTENTION = "model.layers.0.self_attn"
FAULTS = (
    Fault("rope_theta", "layers", _ATTENTION),
    Fault("rope_scaling", "layers", _ATTENTION, "llama"),
    Fault("rounded_inv_freq", "layers", _ATTENTION, "wide_heads", input="long"),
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
)
