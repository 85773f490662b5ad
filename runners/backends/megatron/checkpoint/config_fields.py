"""Says what each field of a saved Megatron config means for the model, and which ones differ from HF's.

Every field of `TransformerConfig` and argument of `GPTModel` is compared unless a table here exempts it. So
a field that a later megatron-core adds is compared as soon as that release is installed.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from megatron.core import ModelParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.settings.fields import agrees, is_unread
from runners.backends.megatron.settings.translate import needed_fields
from runners.backends.rules.idle import matches
from runners.traits import Traits

# Each table is a string of shell patterns, written against megatron-core 0.15 to 0.21.
# These say how a model is laid out, initialised, stored or computed. They change only its rounding.
_SAME_MATHS = """
    _* config pg_collection vp_stage pre_process post_process parallel_output builder extra_checkpoint_*
    *vocab* max_sequence_length seq_length max_seq* hf_model_* generation_config name test_mode
    *_parallel_size *_parallel_num_* *_context_parallel moe_extended_tp async_tensor_* *pipeline* *tp_comm*
    cp_* *_cp_* gtp_* *_gtp_* *overlap* *nccl* *_comm_stream *pack* symmetric_ar_type
    *init_method* init_model_* *_scale_func *_logging log_* config_logger_dir
    *fusion* *fuse* *_backend *_backend_config *_impl *kernel* flash_* use_te_* use_transformer_engine_*
    *recompute* *offload* *cuda_graph* distribute_saved_activations *inference* batch_invariant_* mlp_chunks_*
    persist_layer_norm memory_efficient_layer_norm *scatter_* disable_* hetereogenous_dist_checkpoint
    use_arbitrary_attention_mask *grouped_gemm* *_dtype *fp32* *bf16* fp16_* apply_query_key_layer_scaling
    *fp8_* *_fp8 fp4_* tp_only_amax_red *kitchen* restore_modelopt_state
    moe_*dispatcher* moe_*deepep* moe_hybridep_* moe_paged_stash* moe_*grouped* moe_router_padding_*
    moe_enable_routing_replay moe_ep_invariant_combine moe_virtual_expert_load_balance
    calculate_per_token_loss moe_router_load_balancing_type moe_router_skip_muon
"""
# These are read only when a switch that is itself checked is on, such as `multi_latent_attention`.
_BEHIND_A_SWITCH = """
    dsa_* csa_* linear_* gdn_* gdp_* *mamba_* mhc_* mup_* yarn_* mrope_section qk_clip_*
    mtp_[!n]* mtp_normalize_* *_for_mtp moe_shared_expert_g* moe_shortcut_[!c]* moe_router_bias_update_rate
    moe_router_quantile_* moe_router_qb_* moe_token_drop_policy moe_pad_* moe_use_norm_before_up_proj
    *_lora_rank qk_*head_dim v_head_dim rope_type rotary_scaling_factor mscale* cache_mla_latents
"""
# These belong to the run that trained the weights. A cell trains by its own recipe, in its own dtype.
_RECIPE = "*_dropout moe_aux_loss_coeff moe_z_loss_coeff qk_clip mtp_num_layers fp8 fp4 quant_recipe"
_LAYER_SPECS = "transformer_layer_spec mtp_*_spec"  # saved_config.py renames one that is not Megatron's own
# These change the output, but only a later megatron-core, Megatron Bridge or NeMo has them. Each maps to the
# value at which it does nothing.
_ELSEWHERE = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "wide_residual")),
    **dict.fromkeys(("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear")),
    **dict.fromkeys(("moe_router_force_biased", "moe_mlp_glu_interleave_size")),
    **dict.fromkeys(("moe_expert_rank_capacity_factor", "experimental_attention_variant", "moe_latent_size")),
    **dict.fromkeys(("use_mup", "enable_mhc_connections", "moe_shortcut_connection"), False),
    **dict.fromkeys(("qk_l2_norm", "attention_output_gate"), False),
    "moe_num_hash_layers": 0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "old_context_len": 8192,
}
# Megatron-LM saves hundreds of training flags beside the model's. These look like the model's.
_MODEL_FLAGS = (
    "*softcap* *clamp* *_multiplier *alibi* *rope_theta* *layernorm_[!e]* *_norm_type custom_*_spec"
)
_FILLED_IN_BY_MEGATRON = ("kv_channels", "ffn_hidden_size", "num_query_groups", "moe_ffn_hidden_size")


def _is_exempt(name: str) -> bool:
    is_parallel = any(field.name == name for field in dataclasses.fields(ModelParallelConfig))
    exempt = f"{_SAME_MATHS} {_BEHIND_A_SWITCH} {_RECIPE} {_LAYER_SPECS}"
    return is_parallel or (name not in _ELSEWHERE and matches(name, exempt))


def _defaults() -> dict[str, Any]:
    return _ELSEWHERE | {
        name: parameter.default
        for constructor in (TransformerConfig, GPTModel)
        for name, parameter in inspect.signature(constructor).parameters.items()
        if not _is_exempt(name)
    }


def expected_config(traits: Traits) -> dict[str, Any]:
    """The value that the Hugging Face model needs for each field that can change its output."""
    expected = _defaults() | needed_fields(traits)
    is_unused = {
        "moe_*": not traits.moe_layers,
        "moe_router_group_topk": True,  # it follows `moe_router_num_groups`
        "glu_linear_offset activation_func_clamp_value": not expected["gated_linear_unit"],
        "window_attn_skip_freq": not expected["window_size"],
        "rotary_* *rope_* seq_len_interpolation_factor": expected["position_embedding_type"] != "rope",
        "rope_scaling_factor *_freq_factor old_context_len": not expected["rope_scaling"],
    }
    unused = " ".join(patterns for patterns, holds in is_unused.items() if holds)
    return {
        name: value
        for name, value in expected.items()
        if not (matches(name, unused) or is_unread(name, expected))
    }


def differences(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """The fields in which the saved config differs from `expected_config`."""
    left_open = [name for name in _FILLED_IN_BY_MEGATRON if saved.get(name) is None]
    compared = [name for name in expected if name in saved and name not in left_open]
    return [name for name in compared if not agrees(name, saved[name], expected)]


def recipe_fields(saved: Mapping[str, Any]) -> list[str]:
    """The fields of the training recipe that are on in the saved config."""
    recipe = {name: value for name, value in saved.items() if matches(name, _RECIPE)}
    return [name for name, value in recipe.items() if (any(value) if isinstance(value, list) else value)]


def unknown_fields(saved: Mapping[str, Any], has_training_flags: bool) -> list[str]:
    """The fields that are set, may change the output, and have no meaning that matrix knows."""
    known = _defaults()
    return [
        name
        for name, value in saved.items()
        if name not in known and value is not None and value is not False and not _is_exempt(name)
        if not has_training_flags or matches(name, _MODEL_FLAGS)
    ]
