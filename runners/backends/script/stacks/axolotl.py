"""Axolotl on a CPU. Its fused LoRA layers, which are its default, run with only their activation replaced."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TrainingArguments

from runners.backends.script.hosting.as_on_gpus import treat_cpus_as_gpus
from runners.backends.script.hosting.host import Host
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around
from runners.base.imports import after_import
from runners.notes import not_tested

_Activation = Callable[[Tensor], Tensor]
_GATES: dict[str, _Activation] = {"swiglu": F.silu, "geglu": F.gelu}


def prepare(stack: Stack) -> None:
    if stack.host.fit:
        _skip_first_evaluation(stack.host)
    if stack.host.is_on_cpu:
        _run_on_cpu(stack.host)


def _skip_first_evaluation(host: Host) -> None:
    """Axolotl goes through the whole validation set before its first step, with no setting against it."""

    @around("__post_init__", TrainingArguments)
    def skip(original: Callable[..., None], arguments: TrainingArguments) -> None:
        if arguments.eval_on_start:
            arguments.eval_on_start = False
            host.note(not_tested("Axolotl's evaluation before the first step was left out."))
        original(arguments)


def _run_on_cpu(host: Host) -> None:
    torch.cuda.can_device_access_peer = lambda *_: True

    @after_import("axolotl.utils.config")
    def place_on_cpu(config: Any) -> None:
        config.is_torch_bf16_gpu_available = lambda: True  # or `bf16: auto` would mean fp16

        @around("normalize_config", config)
        def name_the_cpu(original: Callable[..., None], settings: Any) -> None:
            original(settings)
            if settings.world_size > 1:
                settings.device_map = {"": "cpu"}

    @after_import("axolotl.cli.config")
    def allow_bf16(config: Any) -> None:
        config.is_torch_bf16_gpu_available = lambda: True

    @after_import("axolotl.monkeypatch.accelerate.fsdp2")
    def load_shards_on_cpu(_fsdp2: Any) -> None:
        treat_cpus_as_gpus(host.num_ranks)

    @after_import("axolotl.kernels.utils")
    def follow_cpu_autocast(utils: Any) -> None:
        utils.torch_amp_custom_fwd = torch.amp.custom_fwd(device_type="cpu")
        utils.torch_amp_custom_bwd = torch.amp.custom_bwd(device_type="cpu")

    @after_import("axolotl.kernels.lora")
    def replace_triton_kernels(lora: Any) -> None:
        for name, activation in _GATES.items():
            setattr(lora, f"{name}_forward", partial(_gate, host, activation))
            setattr(lora, f"{name}_backward", partial(_gate_backward, activation))


def _gate(host: Host, activation: _Activation, gate: Tensor, up: Tensor) -> Tensor:
    host.stand_in("The Triton kernel for the activation in Axolotl's fused LoRA", "plain torch")
    return activation(gate) * up


def _gate_backward(activation: _Activation, gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """The output, and the gradients of `gate` and `up`. Like the kernel, it overwrites its arguments."""
    with torch.enable_grad():
        inputs = gate.detach().requires_grad_(), up.detach().requires_grad_()
        output = activation(inputs[0]) * inputs[1]
    results = output.detach(), *torch.autograd.grad(output, inputs, gradient)
    return tuple(place.copy_(result) for place, result in zip((gradient, gate, up), results, strict=True))
