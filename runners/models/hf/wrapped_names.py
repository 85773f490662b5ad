"""The names of a model's tensors and modules, without what peft and torch's wrappers add to them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?=\.|$)")
_AROUND_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name).lstrip(".")


def unwrapped_key(key: str) -> str:
    """A stored tensor's name without wrappers, or the `module.` that DDP and DeepSpeed put in front."""
    return re.sub(r"^(module\.)+", "", unwrapped(key))


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {unwrapped(name): module for name, module in model.named_modules()}


def plain_name(name: str, first_names: Mapping[str, str], adapter: str = "default") -> str:
    """A tensor's name in the base model. For an adapter's tensor, its name without the adapter's own."""
    name = unwrapped(name)
    return first_names.get(_AROUND_BASE.sub("", name)) or re.sub(rf"\.{re.escape(adapter)}(?=\.|$)", "", name)


def plain_parameters(
    model: nn.Module, first_names: Mapping[str, str], adapter: str = "default"
) -> Iterator[tuple[str, nn.Parameter]]:
    """The parameters by their plain names, without other adapters'. Pass the model, not peft's wrapper."""
    others = set(getattr(model, "peft_config", ())) - {adapter}
    for name, parameter in model.named_parameters():
        plain = plain_name(name, first_names, adapter)
        if plain in first_names or others.isdisjoint(name.split(".")):
            yield plain, parameter
