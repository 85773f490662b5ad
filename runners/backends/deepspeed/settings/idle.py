"""The options that DeepSpeed reads and then ignores in some cells."""

from collections.abc import Mapping
from typing import Any

from runners.backends.rules.idle import Rule
from runners.cell import Cell

_STAGE_3 = """
    stage3_* offload_param.* cpu_offload_param sub_group_size prefetch_bucket_size *_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_* module_granularity_threshold allgather_sequential
    use_all_reduce_for_fetch_params zero_hpz_* zero_quantized_* memory_efficient_linear leaf_module.*
"""
_STAGES_1_AND_2 = "allgather_partitions allgather_bucket_size round_robin_gradients use_multi_rank_*"
_DYNAMIC_SCALE = "fp16.initial_scale_power fp16.loss_scale_window fp16.*hysteresis fp16.min_loss_scale"
_OFFLOADS = ("zero_optimization.offload_param", "zero_optimization.offload_optimizer")
_SWITCHED = """
    torch_autocast hybrid_engine expert_parallel autotuning flops_profiler comms_logger tensorboard wandb
    csv_monitor comet
"""


def unless_auto(value: Any) -> Any:
    return None if value == "auto" else value


def claims(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that must show an effect: all but those of a section that is off, or left to the dtype."""
    return {
        path: value
        for path, value in values.items()
        if path != "zero_optimization.stage"
        if values.get(f"{path.rpartition('.')[0]}.enabled", True) not in (False, "auto")
    }


def file_rules(values: Mapping[str, Any]) -> list[Rule]:
    """More rules, for the entries of an `options_file`."""
    return [
        (f"{name}.*", values.get(f"{name}.device") in (None, "none", "auto"), "nothing is offloaded")
        for name in _OFFLOADS
    ]


def idle_rules(cell: Cell, values: Mapping[str, Any], is_pipeline: bool) -> list[Rule]:
    """The rules for an option of any origin."""
    layout = cell.layout
    is_scale_fixed = values.get("fp16.loss_scale") != 0
    stage = layout.zero or unless_auto(values.get("zero_optimization.stage")) or 0
    uses_nvme = any(values.get(f"{section}.device") == "nvme" for section in _OFFLOADS)

    def of_zero(patterns: str) -> str:
        return " ".join(f"zero_optimization.{pattern}" for pattern in patterns.split())

    return [
        ("zero_optimization.*", stage == 0, "the layout has no ZeRO stage"),
        (of_zero(_STAGE_3), stage != 3, "only ZeRO stage 3 uses it"),
        (of_zero(_STAGES_1_AND_2), stage == 3, "ZeRO stage 3 does not use it"),
        (of_zero("overlap_comm"), is_pipeline, "DeepSpeed's pipeline switches it off"),
        ("fp16.*", cell.dtype.torch_name != "float16", "the dtype is not fp16"),
        ("bf16.*", cell.dtype.torch_name != "bfloat16", "the dtype is not bf16"),
        (_DYNAMIC_SCALE, is_scale_fixed, "the scale is fixed unless fp16.loss_scale is 0"),
        *(
            (f"{name}.*", not values.get(f"{name}.enabled"), f"{name}.enabled is not set")
            for name in _SWITCHED.split()
        ),
        ("vocabulary_size", True, "DeepSpeed uses it only for a warning"),
        ("pipeline.*", not is_pipeline, "the layout has no pp"),
        ("pipeline.partition pipeline.seed_layers", True, "DeepSpeed never looks it up"),
        ("pipeline.*_partitioned", layout.tp == 1, "the layout has no tp"),
        ("tensor_parallel.*", layout.tp == 1 or is_pipeline, "AutoTP does not run in it"),
        ("seq_parallel_*", layout.cp == 1, "the layout has no cp"),
        ("expert_parallel.*", not cell.model.traits.moe_layers, "the model has no experts"),
        ("aio.*", not uses_nvme, "nothing is offloaded to NVMe"),
        ("activation_checkpointing.*", True, "only `deepspeed.checkpointing.configure` applies it"),
        ("compile.*", True, "the engine is not compiled"),
        ("data_efficiency.* dataloader_drop_last", True, "the batch does not come from DeepSpeed's loader"),
    ]
