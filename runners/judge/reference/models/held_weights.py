"""The reference's weights, all on the device at once. Its gradients are summed on the host."""

import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runners.cell import Computation
from runners.judge.reference.models.gradient_sums import GradientSums
from runners.models.checkpoint.pretrained import load_pretrained
from runners.models.checkpoint.source import Source
from runners.models.hf.adapters import add_adapter
from runners.models.hf.config import EAGER_KERNELS, load_config
from runners.models.hf.wrapped_names import plain_parameters


def load_model(spec: Computation, source: Source, change: Callable[[Any], None] = lambda _: None) -> Any:
    """Hugging Face's class with the source's weights. `change` comes before the adapter is added."""
    config = load_config(spec.model)
    model = load_pretrained(spec.model, source, config, dtype=source.dtype, **EAGER_KERNELS)
    change(model)
    if spec.model.adapter:
        add_adapter(model, spec.model.adapter.config)
    return model


class HeldWeights:
    def __init__(
        self,
        spec: Computation,
        source: Source,
        device: torch.device,
        dtype_of: Callable[[str], torch.dtype],
        model: nn.Module | None = None,
    ) -> None:
        """A `model` that is given need not have the source's weights yet."""
        described, self._source = spec.model, source
        self.model = load_model(spec, source) if model is None else model
        self.model.to(device)
        self._parameters = dict(plain_parameters(self.model, source.canonical))
        # Only the parameters are cast, because `model.to(dtype)` would also round RoPE's frequency buffers.
        for name, parameter in self._parameters.items():
            is_loaded = (
                model is None and name not in source.adapter and parameter.dtype == source.dtype_of(name)
            )
            values = parameter.data if is_loaded else source.read(name)
            parameter.data = values.to(device, dtype_of(name), copy=True)
            parameter.requires_grad_(described.traits.parameters[name].trains)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(_move_early, weakref.ref(self), name))
        self.masters: dict[str, Tensor] = {}  # those that were set
        self._sums = GradientSums()
        self._summed_wide: Collection[str] = ()

    def weight(self, name: str) -> Tensor:
        return self._parameters[name].detach().cpu()

    @torch.no_grad()
    def set(self, masters: Mapping[str, Tensor]) -> None:
        self.masters |= masters
        for name, master in masters.items():
            self._parameters[name].copy_(master.to(self._source.dtype_of(name)))

    def running(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def start_gradients(self, wide: torch.dtype, loss_scale: float, summed_wide: Collection[str]) -> None:
        """The passes' gradients are summed in their own dtype, but for those in `summed_wide`."""
        self._sums = GradientSums(wide, loss_scale)
        self._summed_wide = {
            name for name, held in self._parameters.items() if held.dtype == wide or name in summed_wide
        }

    def end_pass(self) -> None:
        """Each gradient has been added to its sum as soon as autograd had it."""

    def take_gradients(self) -> dict[str, Tensor]:
        self._summed_wide = ()
        for name in self._source.trained:
            self._add_to_sum(name)
        return self._sums.take(self._source)

    def _add_to_sum(self, name: str) -> None:
        parameter = self._parameters[name]
        if parameter.grad is not None:
            self._sums.add(name, parameter.grad)
        parameter.grad = None


def _move_early(owner: "weakref.ref[HeldWeights]", name: str, _parameter: Tensor) -> None:
    """So one gradient is in memory at a time. A strong reference would keep a model that is released."""
    if (weights := owner()) and name in weights._summed_wide:
        weights._add_to_sum(name)
