"""verl's SFT trainer: a platform for the CPU, and the settings that only its defaults give."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from omegaconf import DictConfig, open_dict

from runners.backends.script.hosting.autocast import autocast_losses_as_cuda_does
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import

_MEMORY_COUNTS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_IDLE_CALLS = ("empty_cache", "set_device", "synchronize")


def prepare(stack: Stack) -> None:
    if stack.host.is_on_cpu:
        os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # its engines are registered for no other
        after_import("verl.plugin.platform.platform_manager")(_set_cpu_platform)
        after_import("verl.utils.fsdp_utils")(_number_the_cpu)
        after_import("torch.distributed.fsdp._init_utils")(_let_fsdp1_broadcast_cpu_weights)
        autocast_losses_as_cuda_does()  # it leaves its log-probabilities to autocast

    @after_import("verl.utils.device")
    def see_whole_config(device: Any) -> None:
        # The trainer is `__main__`, and this is the first function of verl that it hands its config to.
        @around("auto_set_device", device)
        def adjust(original: Callable[..., None], config: DictConfig) -> None:
            original(config)
            if "engine" in config:  # those of reinforcement learning have one for each role
                _adjust(stack, config)


@ours
def _adjust(stack: Stack, config: DictConfig) -> None:
    host, trainer = stack.host, config.trainer
    trainer.default_local_dir = host.outputs.moved(trainer.default_local_dir, "default_local_dir")
    if host.is_on_cpu:
        trainer.device = "cpu"
    if host.fit:
        _fit_data(stack, config.data)
    if host.asks_for_fp32 and str(config.engine.strategy).startswith("fsdp"):
        with open_dict(config):  # FSDP computes in bf16 unless this is given, whatever `dtype` says
            config.engine.mixed_precision = {"param_dtype": "fp32"}


def _fit_data(stack: Stack, data: DictConfig) -> None:
    length = data.max_length
    stack.settings.in_object(data)
    if "val_max_samples" in data:  # a short run ends with its validation, which is not judged
        data.val_max_samples = data.train_batch_size
    if data.max_length < length:
        data.max_token_len_per_gpu = min(data.max_token_len_per_gpu, data.max_length)
        if data.truncation == "error":  # their documents would have fitted
            data.truncation = "right"


def _set_cpu_platform(manager: Any) -> None:
    cpu = SimpleNamespace(
        **dict.fromkeys(_MEMORY_COUNTS, lambda *_: 0),
        **dict.fromkeys(_IDLE_CALLS, lambda *_: None),
        is_available=lambda: True,
        mem_get_info=lambda: (0, 0),
        get_device_name=lambda: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
    )

    class CpuPlatform(manager.PlatformCUDA):
        device_name, device_module = "cpu", cpu

        def current_device(self) -> torch.device:
            return torch.device("cpu")

        def communication_backend_name(self) -> str:
            return "gloo"

    manager.set_platform(CpuPlatform())


def _number_the_cpu(fsdp_utils: Any) -> None:
    """Before a save, it spells out the device that FSDP1's weights go back to."""

    @around("load_fsdp_model_to_gpu", fsdp_utils)
    def with_number(original: Callable[..., None], model: Any) -> None:
        with mock.patch.object(fsdp_utils, "get_device_id", return_value=0):
            original(model)


def _let_fsdp1_broadcast_cpu_weights(fsdp: Any) -> None:
    """torch refuses that because NCCL could not do it."""
    fsdp._check_module_states_for_sync_module_states = lambda _states: None
