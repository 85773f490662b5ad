"""Gives a Hugging Face model the cell's adapter, and freezes what the cell does not train."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from runners.backends.protocol import Setup
from runners.models.hf.adapters import add_adapter
from runners.models.hf.wrapped_names import plain_parameters
from runners.parameters import Role


def named_parameters(setup: Setup, model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return plain_parameters(model, setup.source.canonical)


@torch.no_grad()
def adapt(setup: Setup, model: nn.Module, saved: Path | None = None) -> Any:
    """Change the model in place. Returns peft's wrapper, or None for a cell with no adapter.

    `saved` is a folder to load the adapter from, in place of the cell's own.
    """
    adapter = setup.cell.model.adapter
    described = setup.traits.parameters
    wrapper = None
    if adapter and adapter.file and not setup.is_reloading:
        saved = adapter.file.parent
    if adapter and saved:
        from peft import PeftModel

        wrapper = PeftModel.from_pretrained(model, saved, is_trainable=True)
        for name, module in model.named_modules():
            if ".lora_dropout." in name:
                module.p = 0.0
    elif adapter:
        wrapper = add_adapter(model, adapter.config)
    for name, parameter in named_parameters(setup, model):
        if name not in described:
            continue
        if described[name].role is Role.ADAPTER:
            values = parameter.data if saved else setup.source.read(name)
            parameter.data = values.to(parameter.device, setup.source.dtype_of(name))
        if not described[name].trains:
            parameter.requires_grad_(False)
    return wrapper


def save_adapter(wrapper: Any, folder: Path) -> None:
    """All ranks must call this together. As under Trainer, the first gathers the weights and peft saves."""
    state = get_model_state_dict(wrapper, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        # To decide whether the embeddings were resized, peft would look for the base model on the Hub.
        wrapper.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
