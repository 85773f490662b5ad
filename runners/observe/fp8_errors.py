"""Measures each fp8 linear layer against the exact product of its own input and weight.

Through a few blocks, fp8's rounding grows until it hides a scale that is 20% off. One product's is 4%, and
hardly any of that lies along the result, where a wrong scale's does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runners.base.records import Record

_LEAST_PEAK = 1e-30  # of a tensor of zeros
_MOST_POSITIONS = 512  # of one call
_HEADROOMS = (1.0, 1.26, 1.59)  # each rounds all values differently
_LEAST_FLOOR = 0.005  # a scale may be held in bf16


def rounded(values: Tensor, dtype: torch.dtype, headroom: float) -> Tensor:
    """In fp32, the nearest values that fp8 has, if the top of its range is `headroom` times the largest."""
    top = torch.finfo(dtype).max
    step = headroom * values.abs().max().float().clamp(min=_LEAST_PEAK) / top
    return (values.float() / step).clamp(-top, top).to(dtype).float() * step


class Deviation(Record):
    error: float
    floor: float  # the largest error of our own roundings of the same factors

    @property
    def ratio(self) -> float:
        return abs(self.error) / self.floor


class LayerErrors(Record):
    """Of a layer's worst calls."""

    rms: Deviation
    scale: Deviation  # 0.05 if the output is 5% too large


class Fp8Watch:
    def __init__(self) -> None:
        self.saw_fp8 = False  # since the last module returned
        self.is_measuring = False  # the products are then our own
        self._errors: dict[nn.Module, LayerErrors] = {}
        self._called: set[nn.Module] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with nn.modules.module.register_module_forward_hook(torch.compiler.disable(self._after_call)):
            yield

    def errors(self) -> dict[str, LayerErrors]:
        """By each layer's name in the outermost module that was called."""
        names: dict[nn.Module, str] = {}
        for called in self._called:
            for name, layer in called.named_modules():
                names[layer] = max(name, names.get(layer, ""), key=len)
        return {names[layer]: errors for layer, errors in self._errors.items()}

    def _after_call(self, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self._called.add(layer)
        was_in_fp8, self.saw_fp8 = self.saw_fp8, False
        if not (was_in_fp8 and arguments and _is_plain_linear(layer, arguments[0], output)):
            return
        self.is_measuring = True
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            new = _measure(layer, arguments[0], output)
        self.is_measuring = False
        old = self._errors.get(layer, new)
        rms, scale = (
            max(pair, key=lambda one: one.ratio) for pair in ((old.rms, new.rms), (old.scale, new.scale))
        )
        self._errors[layer] = LayerErrors(rms=rms, scale=scale)


def _is_plain_linear(layer: nn.Module, inputs: Any, output: Any) -> bool:
    """Not one with an adapter inside, or whose tensors are sharded or in fp8 already."""
    if not isinstance(layer, nn.Linear) or dict(layer.named_parameters()).keys() - {"weight", "bias"}:
        return False
    tensors = inputs, layer.weight, output
    return all(type(one) in (Tensor, nn.Parameter) and one.numel() and one.itemsize > 1 for one in tensors)


def _measure(layer: nn.Linear, inputs: Tensor, output: Tensor) -> LayerErrors:
    inputs, output = (one.reshape(-1, one.shape[-1])[:_MOST_POSITIONS] for one in (inputs, output))
    bias = (
        torch.zeros((), device=output.device) if layer.bias is None else layer.bias.to(output.dtype).float()
    )
    exact = inputs.float() @ layer.weight.float().T
    # Each position counts alike, since a huge one may be a single value's rounding.
    sizes = exact.norm(dim=-1, keepdim=True)
    sizes = sizes.clamp(min=sizes.median().clamp(min=_LEAST_PEAK))
    direction = exact / sizes
    total = direction.square().sum().clamp(min=_LEAST_PEAK)

    def rms_and_scale(values: Tensor) -> tuple[float, float]:
        error = (values.float() - bias - exact) / sizes
        return float((error.square().sum() / total).sqrt()), float((error * direction).sum() / total)

    ours = []
    for headroom in _HEADROOMS:
        left, right = (rounded(one, torch.float8_e4m3fn, headroom) for one in (inputs, layer.weight))
        ours.append(rms_and_scale((left @ right.T + bias).to(output.dtype)))
    floors = (max(_LEAST_FLOOR, *map(abs, errors)) for errors in zip(*ours, strict=True))
    rms, scale = (
        Deviation(error=error, floor=floor)
        for error, floor in zip(rms_and_scale(output), floors, strict=True)
    )
    return LayerErrors(rms=rms, scale=scale)
