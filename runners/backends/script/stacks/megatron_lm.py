"""Megatron-LM's trainer, `megatron.training`."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch

from runners.backends.script.hosting.host import Host
from runners.backends.script.megatron.trainers.local_layers import turn_off_kernels, use_local_layers
from runners.backends.script.megatron.trainers.miniature import fit_model
from runners.backends.script.megatron.trainers.startup import (
    describe_cpu_as_gpu,
    prepare_datasets,
    restore_kernel_dtypes,
    start_without_cuda,
)
from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import
from runners.notes import not_tested


def prepare(stack: Stack) -> None:
    host = stack.host
    prepare_datasets(host)
    if host.is_on_cpu:
        use_local_layers(host)
        after_import("megatron.training.initialize")(start_without_cuda)

    @after_import("megatron.training.arguments")
    def hook_flags(arguments: Any) -> None:
        # By now they are parsed, and nothing has been derived from them.
        @around("validate_args", arguments)
        def adjust_flags(original: Callable[..., Any], flags: Namespace, *rest: Any, **more: Any) -> Any:
            _adjust(stack, flags)
            return original(flags, *rest, **more)


@ours
def _adjust(stack: Stack, flags: Namespace) -> None:
    host = stack.host
    flags.enable_one_logger = False
    if host.fit:
        fit_model(host, flags)
        _start_afresh(host, flags)
        if flags.step_batch_size_schedule:
            flags.step_batch_size_schedule = None
            flags.global_batch_size = flags.micro_batch_size * host.fit.microbatches * host.job.cell.layout.dp
            host.note(not_tested("Megatron's schedule of batch sizes was replaced by one small size."))
    if host.is_on_cpu:
        describe_cpu_as_gpu()
        turn_off_kernels(host, flags)
        flags.profile = False
    if host.asks_for_fp32:
        restore_kernel_dtypes(flags)
    if host.asks_for_fp32 and _is_for_16_bits(stack):
        flags.fp8 = flags.fp4 = flags.loss_scale = None
        flags.fp8_param_gather = flags.fp4_param_gather = False
        flags.fp16_lm_cross_entropy = flags.fp32_residual_connection = False
        if flags.cross_entropy_loss_fusion:  # up to 0.19 it rounds its gradient to bf16 in any dtype
            flags.cross_entropy_loss_fusion = False
            host.note(not_tested("Megatron's fused cross entropy is for 16 bits, so fp32 ran without it."))


def _is_for_16_bits(stack: Stack) -> bool:
    """Only the first rank is sure to have seen the command with its `--bf16`."""
    exchange = Exchange(stack.host.job.folder)
    if not stack.host.rank:
        exchange.post("half-switch", {"had": torch.tensor([stack.settings.had_half_switch])})
    return bool(exchange.fetch("half-switch")["had"])


def _start_afresh(host: Host, flags: Namespace) -> None:
    """A checkpoint of the full model does not fit its miniature."""
    for name in ("load", "pretrained_checkpoint"):
        folder = getattr(flags, name)
        if folder and os.path.exists(os.path.join(folder, "latest_checkpointed_iteration.txt")):
            setattr(flags, name, None)
            flags.finetune = flags.exit_on_missing_checkpoint = False
            host.note(
                not_tested(f"The checkpoint in {folder} was not loaded: the miniature drew its weights.")
            )
