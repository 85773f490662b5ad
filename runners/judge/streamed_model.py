"""A model whose modules hold their weights only while they run, to save memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.cell import Model
from runners.models.config import EAGER_KERNELS, build_empty, load_config
from runners.models.source import Source


def build_streamed(
    described: Model, source: Source, device: torch.device, dtype_of: Callable[[str], torch.dtype]
) -> PreTrainedModel:
    def read(name: str) -> Tensor:
        # `StayInFloat64` is suspended here, because it would make safetensors read fp32 bytes as fp64.
        with torch._C.DisableTorchFunction():
            return source.read(key := source.canonical[name]).to(device, dtype_of(key))

    model = build_empty(
        load_config(described), described.trust_remote_code, dtype=source.dtype, **EAGER_KERNELS
    )
    for name, buffer in model.named_buffers():
        buffer.data = (source.read(name) if name in source.buffers else buffer.data).to(device)
    for prefix, module in model.named_modules():
        if empty := dict(module.named_parameters(recurse=False)):
            _load_on_call(module, prefix, empty, read)
    return model


def _load_on_call(
    module: nn.Module, prefix: str, empty: dict[str, nn.Parameter], read: Callable[[str], Tensor]
) -> None:
    def load(*_: object) -> None:
        for name in empty:
            setattr(module, name, nn.Parameter(read(f"{prefix}.{name}"), requires_grad=False))

    def free(*_: object) -> None:
        for name, parameter in empty.items():
            setattr(module, name, parameter)

    module.register_forward_pre_hook(load)
    module.register_forward_hook(free)
