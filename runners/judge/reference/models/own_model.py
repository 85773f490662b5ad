"""A script's own class as the truth: the model that the script builds on one rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.models.fp64 import StayInFloat64
from runners.judge.reference.models.held_weights import HeldWeights
from runners.judge.reference.models.hf_model import HfModel
from runners.judge.reference.models.long_inputs import WholeParts
from runners.models.batch import Microbatch
from runners.models.checkpoint.source import Source
from runners.models.own.calls import find_logits
from runners.models.own.snapshot import Snapshot, without_recomputation

_NARROWING = (Tensor.bfloat16, Tensor.half)


class OwnModel(HfModel):
    """A `ReferenceModel`. Given the `truth`, it is that one's floor."""

    def __init__(
        self, spec: ReferenceSpec, source: Source, device: torch.device, truth: HfModel | None = None
    ) -> None:
        assert spec.model.pickled
        self._snapshot = Snapshot.load(spec.model.pickled)
        built_in_fp32 = {held.dtype for held in self._snapshot.model.parameters()} == {torch.float32}
        super().__init__(spec, source, device, truth)
        self.parts = WholeParts(self.model, spec.model.traits, device, None)
        modules, anatomy = dict(self.model.named_modules()), spec.model.traits.anatomy
        self._of_head: list[Tensor] = []
        if anatomy.head in modules:
            modules[anatomy.head].register_forward_hook(lambda *call: self._of_head.append(call[-1]))
        if self.exact:
            _widen_tensors(self.model)
        elif built_in_fp32 and not spec.autocasts and anatomy.blocks:
            for block in modules[anatomy.blocks].children():
                block.register_forward_pre_hook(_cast_as_fsdp_does, with_kwargs=True)

    def _load(self) -> HeldWeights:
        return HeldWeights(self.spec, self._source, self.device, self._dtype_of, self._snapshot.model)

    def _inputs(self, microbatch: Microbatch) -> dict[str, Any]:
        return {"input_ids": microbatch.input_ids}

    def _call(self, inputs: dict[str, Any]) -> Any:
        ids, width = inputs["input_ids"], self.spec.model.traits.vocab_size
        call = self._snapshot.call.for_tokens(ids)
        if self.exact:
            call = tree_map_only(Tensor, _widened, call)
        with without_recomputation(), _never_narrower() if self.exact else nullcontext():
            output = self.model(*call[0], **call[1])
            if not (self._of_head or find_logits(output, (), (*ids.shape, width))):  # its loss calls the head
                output = self.model.get_submodule(self.spec.model.traits.anatomy.head)(output)
        parts = find_logits(output, self._of_head, (*ids.shape, width))
        self._of_head.clear()
        return SimpleNamespace(logits=torch.cat([part.reshape(len(ids), -1, width) for part in parts], dim=1))

    def logits(self, ids: Tensor) -> Tensor:
        """The truth's, for rows that are one document each."""
        with StayInFloat64():
            return self._call({"input_ids": ids.to(self.device)}).logits

    def backward(self, *arguments: Any, **options: Any) -> float:
        with custom_backward_in_fp64():
            return super().backward(*arguments, **options)


class _StayOutOf16Bits(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NARROWING:
            return args[0].double()
        args, kwargs = tree_map_only(torch.dtype, _wider_dtype, (args, kwargs or {}))
        # Its default eps follows the dtype, so fp64 would compute another function.
        if (
            function in (F.rms_norm, torch.rms_norm)
            and (*args, None, None)[3] is None
            and not kwargs.get("eps")
        ):
            args, kwargs = args[:3], {**kwargs, "eps": torch.finfo(torch.float32).eps}
        return function(*args, **kwargs)


@contextmanager
def _never_narrower() -> Iterator[None]:
    """Beyond `StayInFloat64`: a script's own code may also cast to 16 bits, or leave a dtype unsaid."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _StayOutOf16Bits():
            yield
    finally:
        torch.set_default_dtype(usual)


@contextmanager
def custom_backward_in_fp64() -> Iterator[None]:
    """autograd runs the `backward` of a custom function outside the modes of the forward pass."""

    def in_modes(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(node: Any, *gradients: Any) -> Any:
            if not any(getattr(one, "dtype", None) == torch.float64 for one in tree_leaves(gradients)):
                return original(node, *gradients)
            with StayInFloat64(), _never_narrower():
                return original(node, *gradients)

        return apply

    with patch.object(BackwardCFunction, "apply", in_modes(BackwardCFunction.apply)):
        yield


def _wider_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else _wider_dtype(tensor.dtype))


def _widen_tensors(model: nn.Module) -> None:
    """Its buffers, and the tensors that it keeps as plain attributes."""
    for module in model.modules():
        for owner in (vars(module), module._buffers):
            owner.update({name: _widened(held) for name, held in owner.items() if isinstance(held, Tensor)})


def _cast_as_fsdp_does(block: nn.Module, arguments: Any, options: Any) -> Any:
    """Where a block's weights are cast for each pass, so are its inputs, such as RoPE's tables."""
    dtype = next((parameter.dtype for parameter in block.parameters()), torch.float32)
    return tree_map_only(
        Tensor, lambda one: one.to(dtype) if one.is_floating_point() else one, (arguments, options)
    )
