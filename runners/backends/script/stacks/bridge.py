"""Megatron Bridge: its recipes and trainer, and the models that `AutoBridge` builds."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from runners.backends.script.megatron.trainers.local_layers import turn_off_kernels, use_local_layers
from runners.backends.script.megatron.trainers.miniature import fit_model
from runners.backends.script.megatron.trainers.missing_engine import name_missing_classes
from runners.backends.script.megatron.trainers.startup import (
    describe_cpu_as_gpu,
    prepare_datasets,
    restore_kernel_dtypes,
    start_without_cuda,
)
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import
from runners.notes import not_tested


def prepare(stack: Stack) -> None:
    host = stack.host
    os.environ.setdefault("MEGATRON_CONFIG_LOCK_DIR", str(host.job.scratch))
    prepare_datasets(host)
    if host.is_on_cpu:
        use_local_layers(host)
        after_import("megatron.bridge.training.initialize")(start_without_cuda)
        if not importlib.util.find_spec("transformer_engine"):
            name_missing_classes()

    # Its reader opens the weights itself, past transformers.
    @after_import("megatron.bridge.models.hf_pretrained.state")
    def hook_reader(state: Any) -> None:
        @around("__init__", state.SafeTensorsStateSource)
        def read_ours(original: Callable[..., None], source: Any, path: Any, *rest: Any, **more: Any) -> None:
            original(source, stack.checkpoints.folder_for(path, with_weights=False) or path, *rest, **more)

    @after_import("megatron.bridge.models.conversion.auto_bridge")
    def hook_bridges(module: Any) -> None:
        @around("to_megatron_provider", module.AutoBridge)
        def see_wish(
            original: Callable[..., Any], bridge: Any, load_weights: bool = True, *rest: Any, **more: Any
        ) -> Any:
            if load_weights:  # from now on, weights that are not the checkpoint's are a fault
                stack.checkpoints.folder_for(getattr(bridge.hf_pretrained, "model_name_or_path", None))
            return original(bridge, load_weights, *rest, **more)

    @after_import("megatron.bridge.models.transformer_config")
    def hook_models(configs: Any) -> None:
        @around("finalize", configs.TransformerConfig)
        def adjust_model(original: Callable[[Any], None], model: Any) -> None:
            if hasattr(model, "provide"):  # the script may train it in a loop of its own
                _adjust_model(stack, model)
            original(model)

    @after_import("megatron.bridge.training.config")
    def hook_recipes(configs: Any) -> None:
        @around("runtime_config_update", configs)
        def adjust_recipe(original: Callable[[Any], None], recipe: Any) -> None:
            _adjust_recipe(stack, recipe)
            original(recipe)


@ours
def _adjust_model(stack: Stack, model: Any) -> None:
    host = stack.host
    if host.fit:
        stack.settings.in_object(model)
        fit_model(host, model)
        model.sequence_parallel &= model.tensor_model_parallel_size > 1
    if host.asks_for_fp32:
        model.params_dtype = model.pipeline_dtype = model.autocast_dtype = torch.float32
        restore_kernel_dtypes(model)
    if host.is_on_cpu:
        describe_cpu_as_gpu()
        turn_off_kernels(host, model)


@ours
def _adjust_recipe(stack: Stack, recipe: Any) -> None:
    from megatron.bridge.training.mixed_precision import MixedPrecisionConfig, get_mixed_precision_config

    host = stack.host
    stack.settings.in_object(recipe)
    _adjust_model(stack, recipe.model)
    _use_cells_checkpoint(stack, recipe.checkpoint)
    if host.fit and (packing := getattr(recipe.dataset, "offline_packing_specs", None)):
        packing.packed_sequence_size = min(packing.packed_sequence_size, recipe.dataset.seq_length)
    if host.asks_for_fp32:
        full = torch.float32
        recipe.mixed_precision = MixedPrecisionConfig(fp32=True, params_dtype=full, pipeline_dtype=full)
    if host.is_on_cpu:
        if recipe.mixed_precision:
            recipe.mixed_precision = get_mixed_precision_config(recipe.mixed_precision)
        for settings in (recipe.mixed_precision, recipe.comm_overlap):
            turn_off_kernels(host, settings)


def _use_cells_checkpoint(stack: Stack, checkpoint: Any) -> None:
    """Bridge loads a Hugging Face folder wherever it loads a converted one."""
    from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists

    host = stack.host
    if host.fit and checkpoint_exists(checkpoint.load):
        host.note(not_tested(f"The run in {checkpoint.load} was not resumed: it is of the full model."))
        checkpoint.pretrained_checkpoint = checkpoint.pretrained_checkpoint or checkpoint.load
        checkpoint.load = None
    if not (given := checkpoint.pretrained_checkpoint):
        return
    if checkpoint_exists(given) and host.survey.checkpoint:
        host.note(not_tested(f"The cell's weights were loaded in place of the converted ones in {given}."))
        given = host.survey.checkpoint.source
    if folder := stack.checkpoints.folder_for(given):
        checkpoint.pretrained_checkpoint = str(folder)
