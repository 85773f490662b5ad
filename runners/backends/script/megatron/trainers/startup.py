"""Lets a Megatron trainer start: without a GPU, without a compiler, and without indexing a whole corpus."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import around
from runners.base.imports import after_import

_MAX_SAMPLES = 4096  # far more than a cell's steps take


@functools.cache
def prepare_datasets(host: Host) -> None:
    @after_import("megatron.core.datasets.utils")
    def hook_compiler(utils: Any) -> None:
        # The wheel has the compiled helpers, and not the Makefile that this would run.
        @around("compile_helpers", utils)
        def compile_if_missing(original: Callable[[], None]) -> None:
            if not importlib.util.find_spec("megatron.core.datasets.helpers_cpp"):
                original()

    @after_import("megatron.core.datasets.blended_megatron_dataset_builder")
    def hook_builder(module: Any) -> None:
        # It shuffles as many samples as the whole run will take, which may be billions.
        @around("__init__", module.BlendedMegatronDatasetBuilder)
        def fit_sizes(original: Callable[..., None], builder: Any, *rest: Any, **more: Any) -> None:
            original(builder, *rest, **more)
            if host.fit:
                builder.sizes = [size and min(size, _MAX_SAMPLES) for size in builder.sizes]
            if not builder.config.mock or builder.config.path_to_cache:
                # By default the index is written beside the data.
                given = builder.config.path_to_cache or "dataset_index"
                builder.config.path_to_cache = host.outputs.moved(given, "path_to_cache")


def start_without_cuda(initialize: Any) -> None:
    """`initialize` is the trainer's module of that name."""

    @around("initialize_megatron", initialize)
    def allow_cpu(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return original(*arguments, **options | {"allow_no_cuda": True})

    # These only compile kernels ahead of the first step.
    for name in ("set_jit_fusion_options", "warmup_training_kernels"):
        if hasattr(initialize, name):
            setattr(initialize, name, lambda *_arguments, **_options: None)


def describe_cpu_as_gpu() -> None:
    """From this generation on, Megatron asks for no setting of CUDA's queues."""
    properties = SimpleNamespace(name="cpu", major=10, minor=0, total_memory=0, multi_processor_count=1)
    torch.cuda.get_device_properties = lambda *_device: properties
    torch.cuda.get_device_capability = lambda *_device: (properties.major, properties.minor)


def restore_kernel_dtypes(settings: Any) -> None:
    """Some optional kernels have a dtype of their own. Megatron refuses fp32 there, even if they are off."""
    from megatron.core.transformer import TransformerConfig

    for field in dataclasses.fields(TransformerConfig):
        if field.default == "bf16" and getattr(settings, field.name, None) == "fp32":
            setattr(settings, field.name, field.default)
