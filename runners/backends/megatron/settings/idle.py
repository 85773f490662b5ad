"""The options that Megatron reads and then ignores in some cells."""

from collections.abc import Mapping
from typing import Any

from runners.backends.megatron.settings.translate import model_settings, transformer_settings
from runners.backends.rules.idle import Rule, is_off, matches
from runners.cell import Cell
from runners.obstacles import Unjudged

# The two layer specs, under the names that the option `transformer_impl` has for them.
LOCAL = "local"
TRANSFORMER_ENGINE = "transformer_engine"
_NEEDS_ENGINE = "only the layers of megatron_te use it"
_ENGINE_OPTIONS = """
    *fp8* fp4* tp_comm_* use_te_* tp_only_amax_red first_last_layers_bf16 num_layers_at_*_in_bf16 quant_recipe
    qk_clip* symmetric_ar_type disable_parameter_transpose_cache batch_invariant_mode
"""
_ENGINE_FLAGS = """
    apply_rope_fusion fused_single_qkv_rope moe_permute_fusion moe_router_fusion moe_grouped_gemm
    delay_wgrad_compute cpu_offloading fine_grained_activation_offloading offload_modules persist_layer_norm
    gradient_accumulation_fusion use_precision_aware_optimizer main_*_dtype exp_avg_*dtype
"""
_GPU_FLAGS = """
    moe_enable_deepep moe_flex_* nccl_ub optimizer_cpu_offload optimizer_offload_* overlap_cpu_optimizer_*
"""
PIPELINE = """
    *p2p* pipeline_model_parallel_* *_pipeline_stage account_for_*_split deallocate_pipeline_outputs
    variable_seq_lengths defer_embedding_wgrad_compute wgrad_deferral_limit
"""
# The entries of `recompute_modules` that not every model has, each with the field that gives it one.
_PARTS = {
    "moe": "num_moe_experts",
    "moe_act": "moe_grouped_gemm",
    "shared_experts": "moe_shared_expert_intermediate_size",
}
ROPE = "rotary_* *rope* seq_len_interpolation_factor"
_LATENT = """
    *_lora_rank qk_*head_dim v_head_dim rope_type rotary_scaling_factor original_max_position_embeddings
    beta_* mscale* cache_mla_latents
"""
_NOT_YARN = "rope_scaling* seq_len_interpolation_factor"
_NOT_LATENT = f"softmax_scale {_NOT_YARN}"
_FULL_RECOMPUTE = "recompute_method recompute_num_layers distribute_saved_activations"
_GATE = "glu_linear_offset activation_func_clamp_value"


def claims(cell: Cell, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that must show an effect: those that are on, and that nothing else accounts for."""
    # The truth follows the options of the loss, and the training checks judge them.
    settled = "transformer_impl calculate_per_token_loss"
    if cell.model.traits.moe_layers:
        settled += " moe_router_load_balancing_type moe_aux_loss_coeff"
    if options.get("variable_seq_lengths"):
        settled += " moe_token_dispatcher_type"  # Megatron demands alltoall then, even with no experts
    return {name: value for name, value in options.items() if not (is_off(value) or matches(name, settled))}


def idle_rules(cell: Cell, options: Mapping[str, Any], layer_spec: str, on_cpu: bool) -> list[Rule]:
    """The rules for an option of any origin."""
    get = (transformer_settings(cell.model.traits) | model_settings(cell.model.traits) | dict(options)).get
    layout = cell.layout
    recomputes = "selective" if get("moe_layer_recompute") else get("recompute_granularity")
    is_sharded = get("use_distributed_optimizer", layout.zero)
    absent = [part for part in get("recompute_modules") or () if part in _PARTS and not get(_PARTS[part])]
    return [
        (_ENGINE_OPTIONS, layer_spec == LOCAL, _NEEDS_ENGINE),
        ("fp8_* keep_fp8_*", not get("fp8"), "the option fp8 is not set"),
        ("*cuda_graph* enable_autocast masked_softmax_fusion", on_cpu, "it needs a GPU"),
        ("masked_softmax_fusion", cell.dtype.num_bytes == 4, "that kernel takes only bf16 and fp16"),
        ("moe_*", not get("num_moe_experts"), "the model has no experts"),
        ("moe_shared_expert_[go]*", not get("moe_shared_expert_intermediate_size"), "no expert is shared"),
        ("moe_token_drop_policy", not get("moe_expert_capacity_factor"), "the experts have no capacity"),
        ("moe_router_group_topk", not get("moe_router_num_groups"), "the experts have no groups"),
        ("moe_use_legacy_grouped_gemm", not get("moe_grouped_gemm"), "moe_grouped_gemm is off"),
        ("kitchen_* use_kitchen_attention", not get("use_kitchen"), "use_kitchen is off"),
        ("cpu_offloading_*", not get("cpu_offloading"), "cpu_offloading is off"),
        ("cross_entropy_fusion_impl", not get("cross_entropy_loss_fusion"), "the loss is not fused"),
        (PIPELINE, layout.pp == 1, "the layout has no pp"),
        ("*_per_vp_stage overlap_p2p_*", layout.vp == 1, "the layout has no vp"),
        ("cp_* *_cp_* *context_parallel*", layout.cp == 1, "the layout has no cp"),
        ("tp_* *tensor_model_parallel* distribute_saved_activations", layout.tp == 1, "the layout has no tp"),
        ("scatter_embedding_* clone_scatter_*", not layout.sp, "the layout has no sp"),
        (_FULL_RECOMPUTE, recomputes != "full", "recompute_granularity is not full"),
        ("recompute_modules", recomputes != "selective", "recompute_granularity is not selective"),
        ("recompute_modules", absent, f"the model has no {', '.join(absent)}"),
        ("linear_* dsa_*", not get("experimental_attention_variant"), "the attention is the usual one"),
        (_LATENT, not get("multi_latent_attention"), "the attention is not latent"),
        (_NOT_LATENT, get("multi_latent_attention"), "the latent attention computes its own"),
        (_NOT_YARN, get("position_embedding_type") == "yarn", "YaRN takes its place"),
        (ROPE, get("position_embedding_type") in ("learned_absolute", "none"), "the model has no RoPE"),
        ("rope_scaling_factor", not get("rope_scaling"), "rope_scaling is off"),
        ("window_attn_skip_freq", not get("window_size"), "the model has no window"),
        (_GATE, not get("gated_linear_unit"), "the MLP has no gate"),
        ("mtp_*", not get("mtp_num_layers"), "mtp_num_layers is not set"),
        ("moe_router_bias_update_rate", not get("moe_router_enable_expert_bias"), "the router has no bias"),
        ("sgd_*", get("optimizer") != "sgd", "the optimizer is not sgd"),
        ("adam_* decoupled_weight_decay", get("optimizer") == "sgd", "the optimizer is sgd"),
        ("muon_*", "muon" not in get("optimizer", ""), "the optimizer is not muon"),
        ("min_lr", get("lr_decay_style", "constant") == "constant", "the rate does not decay"),
        ("*loss_scale* hysteresis", cell.dtype.torch_name != "float16", "only fp16 scales the loss"),
        ("*_loss_scale loss_scale_window hysteresis", get("loss_scale", True), "the loss scale is fixed"),
        ("bucket_size", not get("overlap_grad_reduce"), "without overlap_grad_reduce there is one bucket"),
        ("align_param_gather", not get("overlap_param_gather"), "overlap_param_gather is off"),
        ("pad_buckets_* reduce_scatter_* overlap_param_gather", not is_sharded, "the layout has no zero1"),
        (
            "*fsdp* *_sharding_strategy",
            True,
            Unjudged("the model is wrapped in Megatron's DDP, not its FSDP"),
        ),
        ("*init_method* init_model_*", True, "the weights are loaded, not initialised"),
        ("*inference* flash_decode mlp_chunks_for_prefill", True, "no check generates text"),
        ("fp16_lm_cross_entropy", True, "GPTModel stores it and never uses it"),
    ]


def layer_spec_rules(options: Mapping[str, Any], layer_spec: str) -> list[Rule]:
    """The backend chooses the layer spec. These two options only describe it, or choose within it."""
    reason = f"the backend builds the {layer_spec} layers; megatron and megatron_te have one kind each"
    is_engine_kernel = options.get("attention_backend") not in ("auto", "local")
    return [
        ("transformer_impl", options.get("transformer_impl") != layer_spec, reason),
        ("attention_backend", layer_spec == LOCAL and is_engine_kernel, _NEEDS_ENGINE),
    ]


def file_rules(cell: Cell, options: Mapping[str, Any], layer_spec: str, on_cpu: bool) -> list[Rule]:
    """More rules, for the flags of an `options_file`. Inline, such an option goes to Megatron as it is."""
    file = cell.backend.options_file
    unapplied = file.reading.unapplied if file else {}
    fuses_with_engine = options.get("cross_entropy_fusion_impl") == "te"
    dispatcher = options.get("moe_token_dispatcher_type")
    is_uneven = dispatcher == "alltoall" and cell.layout.tp > 1
    return [
        ("cross_entropy_fusion_impl", layer_spec == LOCAL and fuses_with_engine, _NEEDS_ENGINE),
        (_ENGINE_FLAGS, layer_spec == LOCAL, _NEEDS_ENGINE),
        *((name, True, option.reason) for name, option in unapplied.items()),
        (_GPU_FLAGS, on_cpu, "it needs a GPU"),
        ("moe_token_dispatcher_type", on_cpu and dispatcher == "flex", "it needs a GPU"),
        ("moe_token_dispatcher_type", on_cpu and is_uneven, "under tp it needs a GPU"),
    ]
