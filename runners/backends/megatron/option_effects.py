"""Refuses a Megatron option that contradicts the cell or would do nothing in it.

The rules here cover the options that Megatron reads and then ignores. Any other is watched, and must be read.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

from runners.backends import options as shared
from runners.backends.megatron.config import parallel_settings, sort_options
from runners.backends.megatron.option_types import typed
from runners.backends.megatron.recipe import Schedule
from runners.backends.megatron.translate import model_settings, transformer_settings
from runners.backends.options import Rule, contradiction, is_off, matches
from runners.backends.protocol import Setup

# These say what the loss and the update are. The truth follows them, and the training checks judge them.
_RECIPE = "calculate_per_token_loss moe_router_load_balancing_type moe_aux_loss_coeff overlap_param_gather"
_TRAINING = """
    *recompute* *grad* *_dropout *offload* cross_entropy_* distribute_saved_activations overlap_p2p_*
    deallocate_pipeline_outputs num_microbatches_with_partial_* overlap_moe_* ep_overlap_* moe_z_loss_coeff
    moe_input_jitter_eps moe_router_bias_update_rate
"""
# `TransformerConfig` turns these into other fields while it is made, and nothing reads them afterwards.
_ALIASES = """
    moe_layer_recompute moe_router_topk_limited_devices moe_enable_deepep moe_router_padding_for_fp8
    enable_cuda_graph external_cuda_graph
"""
_TRANSFORMER_ENGINE = """
    *fp8* fp4* tp_comm_* use_te_* tp_only_amax_red first_last_layers_bf16 num_layers_at_*_in_bf16 quant_recipe
    qk_clip* symmetric_ar_type disable_parameter_transpose_cache batch_invariant_mode
"""
_PIPELINE = """
    *p2p* pipeline_model_parallel_* *_pipeline_stage account_for_*_split deallocate_pipeline_outputs
    variable_seq_lengths defer_embedding_wgrad_compute wgrad_deferral_limit
"""
# The entries of `recompute_modules` that not every model has, each with the field that gives it one.
_PARTS = {
    "moe": "num_moe_experts",
    "moe_act": "moe_grouped_gemm",
    "shared_experts": "moe_shared_expert_intermediate_size",
}
_ROPE = "rotary_* *rope* seq_len_interpolation_factor"
_LATENT = """
    *_lora_rank qk_*head_dim v_head_dim rope_type rotary_scaling_factor original_max_position_embeddings
    beta_*
    mscale* cache_mla_latents
"""
_NOT_YARN = "rope_scaling* seq_len_interpolation_factor"
_NOT_LATENT = f"softmax_scale {_NOT_YARN}"


def checked_options(
    setup: Setup, options: Mapping[str, Any], use_transformer_engine: bool, rules: Sequence[Rule] = ()
) -> dict[str, Any]:
    """The options as Megatron needs them. Call this before the model is built, so that its reads are seen."""
    sort_options(options)  # refuses an unknown name
    values = {name: typed(name, value) for name, value in options.items()}
    layout, dtype = _layout_fields(setup), _dtype_fields(setup)
    _refuse_contradictions(setup, values, layout, dtype)
    # A reload runs under another layout, where the saving layout's sizes would be wrong.
    values = {name: value for name, value in values.items() if name not in layout}
    if not setup.is_reloading:
        asked = {name: value for name, value in values.items() if name not in dtype and not is_off(value)}
        _refuse_other_layers(asked, use_transformer_engine)
        settled = f"transformer_impl {_RECIPE}"
        if not setup.traits.moe_layers:
            settled = " ".join(name for name in settled.split() if not name.startswith("moe_"))
        if asked.get("variable_seq_lengths"):
            settled += " moe_token_dispatcher_type"  # Megatron demands alltoall then, even with no experts
        asked = {name: value for name, value in asked.items() if not matches(name, settled)}
        shared.refuse_idle(asked, [*idle_rules(setup, values, use_transformer_engine), *rules])
        _watch(setup, asked)
    return values


def checked_layer_options(setup: Setup, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a backend that runs Megatron's layers under another engine's schedule and optimizer."""
    parts = sort_options(options)
    reason = "DeepSpeed runs the schedule, the loss and the optimizer"
    schedule = options.keys() & Schedule.model_fields.keys()
    for name in {*parts.ddp, *parts.optimizer, *schedule} - {"params_dtype", "bf16", "fp16"}:
        raise shared.no_effect(name, reason)
    if options.get("recompute_granularity") == "full":
        raise shared.no_effect("recompute_granularity", "pipeline.activation_checkpoint_interval does that")
    unused = " ".join(name for name in parts.model if not matches(name, f"{_ROPE} position_* vocab_size"))
    rules = [(f"{_PIPELINE} cross_entropy_*", True, reason), (unused, True, "no GPTModel is built")]
    return checked_options(setup, options, False, rules)


def _layout_fields(setup: Setup) -> dict[str, Any]:
    fields = parallel_settings(setup, setup.cell.layout)
    return {name: value for name, value in fields.items() if "parallel" in name}


def _dtype_fields(setup: Setup) -> dict[str, Any]:
    fields = parallel_settings(setup, setup.cell.layout)
    dtypes = dict.fromkeys(("params_dtype", "pipeline_dtype", "autocast_dtype"), setup.dtype)
    return {**dtypes, "bf16": fields["bf16"], "fp16": fields["fp16"]}


def _refuse_contradictions(
    setup: Setup, values: Mapping[str, Any], layout: Mapping[str, Any], dtype: Mapping[str, Any]
) -> None:
    cell = setup.cell
    # Without zero1 in the layout, the option adds to what the layout says and contradicts none of it.
    sharding = {"use_distributed_optimizer": True} if cell.layout.zero else {}
    for name, value in values.items():
        needed = {**layout, **sharding}.get(name, value)
        if value != needed and not (name.endswith("_size") and value in (None, 1) and needed in (None, 1)):
            raise contradiction(name, value, "layout", cell.layout.name)
        if value is not None and value != dtype.get(name, value):
            raise contradiction(name, value, "dtype", cell.dtype.name)


def _refuse_other_layers(asked: Mapping[str, Any], use_transformer_engine: bool) -> None:
    """The backend chooses the layer spec. These two options only describe it, or choose within it."""
    spec = "transformer_engine" if use_transformer_engine else "local"
    if asked.get("transformer_impl", spec) != spec:
        reason = (
            f"the backend builds the {spec} layers. megatron has the local ones, and megatron_te the others"
        )
        raise shared.no_effect("transformer_impl", reason)
    kernel = getattr(asked.get("attention_backend"), "name", "auto")
    if not use_transformer_engine and kernel not in ("auto", "local"):
        raise shared.no_effect("attention_backend", "it chooses among the kernels of megatron_te")


def idle_rules(setup: Setup, options: Mapping[str, Any], use_transformer_engine: bool) -> list[Rule]:
    model = transformer_settings(setup.traits) | model_settings(setup.traits)
    get, layout = (model | dict(options)).get, setup.cell.layout
    recomputes = "selective" if get("moe_layer_recompute") else get("recompute_granularity")
    is_sharded = get("use_distributed_optimizer", layout.zero)
    absent = [part for part in get("recompute_modules") or () if part in _PARTS and not get(_PARTS[part])]
    return [
        (_TRANSFORMER_ENGINE, not use_transformer_engine, "only the layers of megatron_te use it"),
        ("fp8_* *_fp8_*", not get("fp8"), "the option fp8 is not set"),
        ("*cuda_graph* enable_autocast masked_softmax_fusion", setup.device.type == "cpu", "it needs a GPU"),
        ("masked_softmax_fusion", setup.dtype.itemsize == 4, "that kernel takes only bf16 and fp16"),
        ("moe_*", not get("num_moe_experts"), "the model has no experts"),
        ("moe_shared_expert_[go]*", not get("moe_shared_expert_intermediate_size"), "no expert is shared"),
        ("moe_token_drop_policy", not get("moe_expert_capacity_factor"), "the experts have no capacity"),
        ("moe_router_group_topk", not get("moe_router_num_groups"), "the experts have no groups"),
        ("moe_use_legacy_grouped_gemm", not get("moe_grouped_gemm"), "moe_grouped_gemm is off"),
        ("kitchen_* use_kitchen_attention", not get("use_kitchen"), "use_kitchen is off"),
        ("cpu_offloading_*", not get("cpu_offloading"), "cpu_offloading is off"),
        ("cross_entropy_fusion_impl", not get("cross_entropy_loss_fusion"), "the loss is not fused"),
        (_PIPELINE, layout.pp == 1, "the layout has no pp"),
        ("*_per_vp_stage overlap_p2p_*", layout.vp == 1, "the layout has no vp"),
        ("cp_* *_cp_* *context_parallel*", layout.cp == 1, "the layout has no cp"),
        ("tp_* *tensor_model_parallel* distribute_saved_activations", layout.tp == 1, "the layout has no tp"),
        ("scatter_embedding_* clone_scatter_*", not layout.sp, "the layout has no sp"),
        (
            "recompute_method recompute_num_layers distribute_saved_activations",
            recomputes != "full",
            "recompute_granularity is not full",
        ),
        ("recompute_modules", recomputes != "selective", "recompute_granularity is not selective"),
        ("recompute_modules", absent, f"the model has no {', '.join(absent)}"),
        ("linear_* dsa_*", not get("experimental_attention_variant"), "the attention is the usual one"),
        (_LATENT, not get("multi_latent_attention"), "the attention is not latent"),
        (_NOT_LATENT, get("multi_latent_attention"), "the latent attention computes its own"),
        (_NOT_YARN, get("position_embedding_type") == "yarn", "YaRN takes its place"),
        (_ROPE, get("position_embedding_type") in ("learned_absolute", "none"), "the model has no RoPE"),
        ("rope_scaling_factor", not get("rope_scaling"), "rope_scaling is off"),
        ("window_attn_skip_freq", not get("window_size"), "the model has no window"),
        (
            "glu_linear_offset activation_func_clamp_value",
            not get("gated_linear_unit"),
            "the MLP has no gate",
        ),
        ("sgd_*", get("optimizer") != "sgd", "the optimizer is not sgd"),
        ("adam_* decoupled_weight_decay", get("optimizer") == "sgd", "the optimizer is sgd"),
        ("muon_*", "muon" not in get("optimizer", ""), "the optimizer is not muon"),
        ("min_lr", get("lr_decay_style", "constant") == "constant", "the rate does not decay"),
        ("*loss_scale* hysteresis", setup.cell.dtype.torch_name != "float16", "only fp16 scales the loss"),
        ("*_loss_scale loss_scale_window hysteresis", get("loss_scale", True), "the loss scale is fixed"),
        ("bucket_size", not get("overlap_grad_reduce"), "without overlap_grad_reduce there is one bucket"),
        ("align_param_gather", not get("overlap_param_gather"), "overlap_param_gather is off"),
        ("pad_buckets_* reduce_scatter_*", not is_sharded, "the layout has no zero1"),
        ("*fsdp* *_sharding_strategy", True, "the model is wrapped in Megatron's DDP, not its FSDP"),
        ("*init_method* init_model_*", True, "the weights are loaded, not initialised"),
        ("*inference* flash_decode mlp_chunks_for_prefill", True, "no check generates text"),
        ("fp16_lm_cross_entropy", True, "GPTModel stores it and never uses it"),
    ]


def _watch(setup: Setup, asked: Mapping[str, Any]) -> None:
    options = sort_options(asked)
    for_training = {*options.ddp, *options.optimizer, *(asked.keys() & Schedule.model_fields.keys())}
    for_training |= {name for name in asked if matches(name, _TRAINING)}
    unreached = set() if setup.trains else for_training
    shared.note_unwitnessed(setup, unreached, "no check of the cell trains")
    # Megatron's optimizer may be the only reader of a field that its config shares with another.
    exempt = {*unreached, *options.optimizer, *_ALIASES.split()}
    shared.await_reads(setup, {*options.transformer, *options.ddp} - exempt, "Megatron")
    shared.watch_fields(setup, TransformerConfig, options.transformer.keys() - exempt)
    shared.watch_fields(setup, DistributedDataParallelConfig, options.ddp.keys() - exempt)
