"""The reference's weights, on the device only while their block runs, forward or backward.

The model's own code runs unchanged. Where autograd would save a weight, it saves the name and reads it again.
Other saved tensors and each finished gradient go to the host, and to disk beyond a budget.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runners.cell import Computation
from runners.jobs import footprint
from runners.judge.reference.models.gradient_sums import GradientSums
from runners.models.checkpoint.source import Source
from runners.models.hf.adapters import add_adapter
from runners.models.hf.config import EAGER_KERNELS, build_empty, load_config
from runners.models.hf.wrapped_names import plain_parameters
from runners.observe import spill

_Slot = tuple[nn.Module, str, str]  # a module, its attribute, and the name of the parameter there


class _Read(torch.autograd.Function):
    """Gives a weight a place in the graph, without the graph holding on to it."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: Tensor, read: Callable[[], Tensor], take: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.take = take
        return read()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.take(gradient)
        return None, None, None


@contextmanager
def _unwatched() -> Iterator[None]:
    """Suspends `StayInFloat64`, which would make safetensors read fp32 bytes as fp64."""
    with torch._C.DisableTorchFunction():
        yield


class StreamedWeights:
    def __init__(
        self, spec: Computation, source: Source, device: torch.device, dtype_of: Callable[[str], torch.dtype]
    ) -> None:
        described, self._source, self._device, self._dtype_of = spec.model, source, device, dtype_of
        self.model = build_empty(
            load_config(described), described.trust_remote_code, dtype=source.dtype, **EAGER_KERNELS
        )
        if described.adapter:
            add_adapter(self.model, described.adapter.config)
        for name, buffer in self.model.named_buffers():
            buffer.data = (source.read(name) if name in source.buffers else buffer.data).to(device)
        names = {id(parameter): name for name, parameter in plain_parameters(self.model, source.canonical)}
        self._units = {
            unit: [
                (owner, key, names[id(parameter)])
                for owner in owners
                for key, parameter in owner._parameters.items()
                if parameter is not None
            ]
            for unit, owners in _units(self.model, self.model.get_submodule(described.traits.anatomy.blocks))
        }
        for unit, slots in self._units.items():
            self._unload(slots)
            if slots:
                unit.register_forward_pre_hook(lambda unit, _inputs: self._load(self._units[unit]))
                unit.register_forward_hook(lambda unit, *_: self._unload(self._units[unit]), always_call=True)
        self.masters: dict[str, Tensor] = {}  # those that were set
        self._trained, self._anchor = set(source.trained), torch.zeros((), requires_grad=True)
        self._loaded: dict[int, str] = {}  # by the address of its storage
        self._num_uses = Counter[str]()  # whose gradient is yet to come
        self._of_this_pass: dict[str, Tensor] = {}
        self._sums = GradientSums()
        self._last_read: tuple[str, Tensor] | None = None
        self._summed_wide = set[str]()

    def weight(self, name: str) -> Tensor:
        return self._source.with_masters(self.masters, name)

    def set(self, masters: Mapping[str, Tensor]) -> None:
        self.masters |= masters

    def running(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack())

    def start_gradients(self, wide: torch.dtype, loss_scale: float, summed_wide: Collection[str]) -> None:
        self._sums, self._summed_wide = GradientSums(wide, loss_scale), set(summed_wide)

    def end_pass(self) -> None:
        self._last_read = None
        for name in list(self._of_this_pass):  # its other use has not reached this loss
            self._add(name)

    def take_gradients(self) -> dict[str, Tensor]:
        self.end_pass()
        self._num_uses.clear()
        return self._sums.take(self._source)

    @_unwatched()
    def _read(self, name: str) -> Tensor:
        return self.weight(name).to(self._device, self._dtype_of(name), copy=name in self.masters)

    @_unwatched()
    def _load(self, slots: list[_Slot]) -> None:
        for owner, key, name in slots:
            read = functools.partial(self._read, name)
            if torch.is_grad_enabled() and name in self._trained:
                self._num_uses[name] += 1
                weight = _Read.apply(self._anchor, read, functools.partial(self._take, name))
            else:
                weight = read()
            owner._parameters[key], self._loaded[weight.untyped_storage().data_ptr()] = weight, name

    @_unwatched()
    def _unload(self, slots: list[_Slot]) -> None:
        for owner, key, name in slots:
            if not (weight := owner._parameters[key]).is_meta:
                self._loaded.pop(weight.untyped_storage().data_ptr(), None)
            # Code outside the module may still ask for its dtype.
            owner._parameters[key] = nn.Parameter(
                torch.empty_like(weight, dtype=self._dtype_of(name), device="meta"), False
            )

    @_unwatched()
    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.numel() and (name := self._loaded.get(tensor.untyped_storage().data_ptr())):
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: self._read_again(name).as_strided(*view)
        device, is_small = tensor.device, tensor.nbytes < footprint.FOOTPRINT.least_spilled_bytes
        kept = tensor.detach() if is_small else spill.keep(tensor)
        return lambda: kept.to(device)

    def _read_again(self, name: str) -> Tensor:
        """Stacked experts ask for the same weight many times in a row."""
        if not self._last_read or self._last_read[0] != name:
            self._last_read = None
            self._last_read = name, self._read(name)
        return self._last_read[1]

    def _take(self, name: str, gradient: Tensor) -> None:
        """A tied weight's gradients are summed within the pass first, as autograd would."""
        self._last_read = None
        self._num_uses[name] -= 1
        if (earlier := self._of_this_pass.get(name)) is not None:
            gradient = earlier.add_(gradient.cpu())
        self._of_this_pass[name] = (
            spill.keep(gradient) if self._num_uses[name] and earlier is None else gradient
        )
        if not self._num_uses[name]:
            self._add(name)

    def _add(self, name: str) -> None:
        self._sums.add(name, self._of_this_pass.pop(name), name in self._summed_wide)


def _units(module: nn.Module, blocks: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """The modules that are loaded whole: each block, and each that stands beside the blocks.

    Code inside one may use any of its weights directly, without calling the module that holds it.
    """
    if not isinstance(module, nn.ModuleList | nn.ModuleDict) and blocks not in module.modules():
        yield module, list(module.modules())
        return
    yield module, [module]
    for child in module.children():
        yield from _units(child, blocks)
