"""Megatron-LM's flags that are not simply a field of megatron-core's configs, written with `_` for `-`.

The names are whole, and not patterns, so that a misspelt flag is never set aside.
"""

from runners.backends.rules.file_options import FROM_INPUT, NO_BEARING
from runners.errors import UsageError, unknown

_LOGGING = """
    log_interval log_params_norm log_num_zeros_in_grad log_throughput log_progress log_energy log_straggler
    log_timers_to_tensorboard log_memory_to_tensorboard log_batch_size_to_tensorboard log_memory_interval
    log_learning_rate_to_tensorboard log_learnig_rate_to_tensorboard log_loss_scale_to_tensorboard
    log_validation_ppl_to_tensorboard log_world_size_to_tensorboard log_optimizer_states_to_tensorboard
    log_max_attention_logit log_device_memory_used logging_level timing_log_level timing_log_option
    barrier_with_level_1_timing barrier_with_L1_time tensorboard_dir tensorboard_log_interval
    tensorboard_queue_size wandb_project wandb_exp_name wandb_save_dir wandb_entity one_logger
    enable_one_logger one_logger_project one_logger_run_name one_logger_async app_tag_run_name
    app_tag_run_version config_logger_dir moe_per_layer_logging disable_straggler_on_startup
    straggler_ctrlr_port straggler_minmax_count profile profile_step_start profile_step_end profile_ranks
    use_pytorch_profiler record_memory_history memory_snapshot_path run_workload_inspector_server
"""
_CHECKPOINTS = """
    save load save_interval persistent_save_interval save_retain_interval save_optim save_rng load_optim
    load_rng load_main_params_from_ckpt finetune pretrained_checkpoint ckpt_step ckpt_format use_dist_ckpt
    dist_ckpt_format auto_detect_ckpt_format dist_ckpt_strictness dist_ckpt_optim_fully_reshardable
    dist_ckpt_save_pre_mcore_014 distrib_optim_fully_reshardable_mem_efficient ckpt_fully_parallel_save
    ckpt_fully_parallel_load ckpt_assume_constant_structure ckpt_convert_format ckpt_convert_save
    ckpt_convert_update_legacy_dist_opt_format async_save use_persistent_ckpt_worker use_checkpoint_args
    use_mp_args_from_checkpoint_args use_tokenizer_model_from_checkpoint_args exit_on_missing_checkpoint
    non_persistent_save_interval non_persistent_ckpt_type non_persistent_global_ckpt_dir
    non_persistent_local_ckpt_dir non_persistent_local_ckpt_algo override_opt_param_scheduler
    use_checkpoint_opt_param_scheduler override_lr_scheduler use_checkpoint_lr_scheduler replication
    replication_jump replication_factor strict_fsdp_dtensor_load
"""
_DATA = """
    data_path train_data_path valid_data_path test_data_path data_args_path per_split_data_args_path split
    data_cache_path data_impl mock_data mmap_bin_files mmap_warmup num_workers num_dataset_builder_threads
    dataloader_type data_sharding create_attention_mask_in_dataloader s3_cache_path object_storage_cache_path
    mid_level_dataset_surplus renormalize_blend_weights vocab_file merge_file vocab_extra_ids tokenizer_type
    tokenizer_model tokenizer_metadata legacy_tokenizer tiktoken_pattern tiktoken_num_special_tokens
    tiktoken_special_tokens tokenizer_hf_use_fast tokenizer_hf_include_special_tokens trust_remote_code
    disable_msc dataloader_fast_cache_load dataloader_defer_npy_index_mmap
"""
_RUN = """
    train_iters train_samples eval_iters eval_interval skip_train test_mode full_validation
    multiple_validation_sets exit_interval exit_duration_in_mins exit_signal_handler exit_signal
    iterations_to_skip train_sync_interval manual_gc manual_gc_interval manual_gc_eval
    empty_unused_memory_level check_for_nan_in_loss_and_grad check_for_spiky_loss
    check_weight_hash_across_dp_replicas_interval rerun_mode error_injection_rate error_injection_type
    result_rejected_tracker_filename adlr_autoresume adlr_autoresume_interval enable_ft_package
    calc_ft_timeouts inprocess_restart enable_experimental use_mcore_models distributed_backend
    distributed_timeout_minutes distributed_timeout_seconds_after_init nccl_communicator_config_path
    use_tp_pp_dp_mapping use_sharp high_priority_stream_groups disable_gloo_process_groups local_rank
    lazy_mpu_init inference_max_requests inference_max_seq_length inference_batch_times_seqlen_threshold
    max_tokens_to_oom async_tensor_model_parallel_allreduce
"""
# torchrun's, which scripts keep in an array beside the others, and the other sections of a test's YAML.
_LAUNCH = """
    nproc_per_node nnodes node_rank master_addr master_port rdzv_id rdzv_backend rdzv_endpoint max_restarts
    standalone tee redirects log_dir ENV_VARS TEST_TYPE METRICS
"""
_INPUT = """
    micro_batch_size global_batch_size rampup_batch_size decrease_batch_size_if_needed seq_length
    encoder_seq_length decoder_seq_length max_position_embeddings reset_position_ids reset_attention_mask
    eod_mask_loss
"""
_WEIGHTS = """
    seed init_method_std embedding_init_method_std init_method_xavier_uniform data_parallel_random_init
    use_cpu_initialization init_model_with_meta_device
"""
_GROUPS = {
    NO_BEARING: f"{_LOGGING} {_CHECKPOINTS} {_DATA} {_RUN} {_LAUNCH}",
    FROM_INPUT: _INPUT,
    "the weights are loaded": _WEIGHTS,
    "dropout is off on both sides": "attention_dropout hidden_dropout",
    "the vocabulary is the model's": "vocab_size padded_vocab_size make_vocab_size_divisible_by",
    "the backend chooses the kernel": "use_flash_attn tp_comm_overlap_cfg",
}
# Each may also be written with `no_` in front.
SET_ASIDE = {name: reason for reason, names in _GROUPS.items() for name in names.split()}

# Flag: the field that takes its value.
RENAMED_IN_MODEL = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
}
RENAMED = RENAMED_IN_MODEL | {
    "encoder_num_layers": "num_layers",
    "model_parallel_size": "tensor_model_parallel_size",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
    "microbatch_group_size_per_virtual_pipeline_stage": "microbatch_group_size_per_vp_stage",
    "overlap_p2p_communication": "overlap_p2p_comm",
    "overlap_p2p_communication_warmup_flush": "overlap_p2p_comm_warmup_flush",
    "accumulate_allreduce_grads_in_fp32": "grad_reduce_in_fp32",
    "ddp_bucket_size": "bucket_size",
    "ddp_average_in_collective": "average_in_collective",
    "ddp_pad_buckets_for_high_nccl_busbw": "pad_buckets_for_high_nccl_busbw",
    "ddp_reduce_scatter_with_fp32_accumulation": "reduce_scatter_with_fp32_accumulation",
    "use_nccl_ub": "nccl_ub",
    "fp8_format": "fp8",
    "fp4_format": "fp4",
    "te_rng_tracker": "use_te_rng_tracker",
    "rope_fusion": "apply_rope_fusion",
    "bias_gelu_fusion": "bias_activation_fusion",
    "bias_swiglu_fusion": "bias_activation_fusion",
    "query_key_layer_scaling": "apply_query_key_layer_scaling",
    "lr_warmup_init": "init_lr",
    "initialization": "perform_initialization",  # it also marks the split weights for the gradient norm
}
# A switch: the field that it switches off. Most others are the field's name after `no_`.
OPPOSITES = {
    "disable_bias_linear": "add_bias_linear",
    "untie_embeddings_and_output_weights": "share_embeddings_and_output_weights",
    "grad_reduce_in_bf16": "grad_reduce_in_fp32",
    "disable_tp_comm_bulk_dgrad": "tp_comm_bulk_dgrad",
    "disable_tp_comm_bulk_wgrad": "tp_comm_bulk_wgrad",
    "disable_tp_comm_overlap_ag": "tp_comm_overlap_ag",
    "disable_tp_comm_overlap_rs": "tp_comm_overlap_rs",
    "disable_tp_comm_split_ag": "tp_comm_split_ag",
    "disable_tp_comm_split_rs": "tp_comm_split_rs",
}
# A switch: the fields that it sets.
SWITCHES: dict[str, dict[str, object]] = {
    "swiglu": {"gated_linear_unit": True, "activation_func": "silu"},
    "quick_geglu": {"gated_linear_unit": True, "activation_func": "quick_gelu"},
    "squared_relu": {"activation_func": "squared_relu"},
    "openai_gelu": {"activation_func": "tanh_gelu"},
    "use_rotary_position_embeddings": {"position_embedding_type": "rope"},
    "recompute_activations": {"recompute_granularity": "selective"},
}
# These say nothing that the model or the backend does not: they are off here, or go with another flag.
IMPLIED = ("no_position_embedding", "no_scatter_gather_tensors_in_pipeline")
LISTS = ("recompute_modules", "offload_modules", "hierarchical_context_parallel_sizes", "mrope_section")
# Planning reads these itself. They are here to be suggested for a misspelt flag.
_READ = """
    lr_warmup_iters lr_warmup_samples lr_warmup_fraction lr_decay_iters lr_decay_samples lr_wsd_decay_iters
    lr_wsd_decay_samples group_query_attention num_layers_per_virtual_pipeline_stage
"""


def unknown_flag(flag: str, fields: set[str]) -> UsageError:
    """The error for a flag that is in no table here, and is none of the installed Megatron's `fields`."""
    choices = {*fields, *SET_ASIDE, *RENAMED, *OPPOSITES, *SWITCHES, *_READ.split()}
    if flag.startswith("--"):
        choices = {f"--{choice.replace('_', '-')}" for choice in choices}
    hint = "If it is right, it is one that the cell cannot apply: take it out of options_file."
    return unknown("Megatron-LM flag", flag, choices, hint)
