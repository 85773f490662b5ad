"""Gives a Hugging Face model the cell's adapter, and freezes what the cell does not train."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from runners.backends.protocol import Setup
from runners.models.adapters import add_adapter
from runners.models.wrapped_names import plain_parameters
from runners.parameters import Role


def named_parameters(setup: Setup, model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return plain_parameters(model, setup.source.canonical)


@torch.no_grad()
def adapt(setup: Setup, model: nn.Module) -> Any:
    """Change the model in place. Returns peft's wrapper, or None for a cell with no adapter."""
    adapter, described, wrapper = setup.cell.model.adapter, setup.traits.parameters, None
    if adapter and adapter.file:
        from peft import PeftModel

        wrapper = PeftModel.from_pretrained(model, adapter.file.parent, is_trainable=True)
        for name, module in model.named_modules():
            if ".lora_dropout." in name:
                module.p = 0.0
    elif adapter:
        wrapper = add_adapter(model, adapter.config)
    for name, parameter in named_parameters(setup, model):
        if name not in described:
            continue
        if described[name].role is Role.ADAPTER:
            values = parameter.data if adapter and adapter.file else setup.source.read(name)
            parameter.data = values.to(parameter.device, setup.source.dtype_of(name))
        if not described[name].trains:
            parameter.requires_grad_(False)
    return wrapper
