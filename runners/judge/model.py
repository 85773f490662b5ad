"""The Hugging Face model as the reference: in fp64 for the truth, in the cell's dtype for the floor."""

import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from runners.cell import Cell
from runners.errors import unknown
from runners.judge.precise import FollowRouting, StayInFloat64
from runners.judge.streaming import streams_reference
from runners.models.adamw import make_adamw
from runners.models.batch import Batch, Microbatch
from runners.models.config import build_empty, load_config
from runners.models.source import Source
from runners.observe.pieces import Kind
from runners.observe.sink import Sink
from runners.observe.taps import Taps, emit_hf_layer, tap_hf_modules
from runners.observe.user_taps import match_taps

Routing = Mapping[str, Tensor]  # for each router's name, its choices as [tokens, experts]
# Microbatches are kept small so that the floor accumulates its gradients, and therefore rounds them, about as
# often as an engine does.
_MAX_ROWS, _MAX_TOKENS = 4, 2048
_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


class ReferenceModel:
    def __init__(self, cell: Cell, source: Source, device: torch.device, exact: bool) -> None:
        self.cell, self.device, self.exact = cell, device, exact
        self._dtype = torch.float64 if exact else source.dtype
        self.model = self._stream(source) if streams_reference(cell) else self._load(source)
        self.model.eval()
        if exact:
            for buffer in self.model.buffers():
                if buffer.is_floating_point():
                    buffer.data = buffer.data.double()
        modules = dict(self.model.named_modules())
        self._taps = Taps()
        tap_hf_modules(self._taps, modules, cell.model.traits)
        for name in extra_taps(cell, modules):
            self._taps.on_output(modules[name], Kind.LAYER, emit_hf_layer(name))
        self._routers = {name: FollowRouting(modules[name]) for name in cell.model.traits.routers}
        self.parameters = dict(self.model.named_parameters())
        if cell.num_steps:
            wide = torch.float64 if exact else torch.float32
            self.masters = {name: parameter.detach().to(wide) for name, parameter in self.parameters.items()}
            self._optimizer = make_adamw(self.masters.values(), cell.recipe)

    def _load(self, source: Source) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_pretrained(
            source.folder,
            config=load_config(self.cell.model),
            dtype=source.dtype,
            trust_remote_code=self.cell.model.trust_remote_code,
            **_KERNELS,
        ).to(self.device)
        # Only the parameters are cast, because `model.to(dtype)` would also round RoPE's frequency buffers.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self._dtype, copy=True)
        return model

    def _stream(self, source: Source) -> PreTrainedModel:
        """To save memory, build a model whose modules hold their weights only while they run."""
        model = build_empty(
            load_config(self.cell.model), self.cell.model.trust_remote_code, dtype=source.dtype, **_KERNELS
        )
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device)
        for prefix, module in model.named_modules():
            if empty := dict(module.named_parameters(recurse=False)):
                self._load_on_call(module, prefix, empty, source)
        return model

    def _load_on_call(
        self, module: nn.Module, prefix: str, empty: dict[str, nn.Parameter], source: Source
    ) -> None:
        def load(*_: object) -> None:
            for name in empty:
                # `StayInFloat64` is suspended here, because it would make safetensors read fp32 bytes as
                # fp64.
                with torch._C.DisableTorchFunction():
                    values = source.read(source.canonical[f"{prefix}.{name}"])
                setattr(module, name, nn.Parameter(values.to(self.device, self._dtype), requires_grad=False))

        def free(*_: object) -> None:
            for name, parameter in empty.items():
                setattr(module, name, parameter)

        module.register_forward_pre_hook(load)
        module.register_forward_hook(free)

    def _passes(self, batch: Batch, sink: Sink, routing: Routing) -> Iterator[tuple[Microbatch, Tensor]]:
        max_rows = _MAX_ROWS if self.cell.num_steps else len(batch.documents)
        for microbatch in batch.alone(max_rows, _MAX_TOKENS):
            for name, router in self._routers.items():
                router.counts = routing[name][microbatch.tokens.flatten()] if routing else None
            with (
                self._taps.watching(sink, microbatch.tokens),
                StayInFloat64() if self.exact else nullcontext(),
            ):
                logits = self.model(input_ids=microbatch.input_ids.to(self.device), use_cache=False).logits
            yield microbatch, logits

    @torch.no_grad()
    def forward(self, batch: Batch, sink: Sink, routing: Routing) -> None:
        for microbatch, logits in self._passes(batch, sink, routing):
            sink.logits(logits, microbatch.tokens)

    def backward(self, batch: Batch, sink: Sink, routing: Routing) -> float:
        """Leave the batch's gradient on the masters, and return its norm."""
        loss_scale = 1.0 if self.exact else self.cell.dtype.loss_scale
        total = 0.0
        for microbatch, logits in self._passes(batch, sink, routing):
            wide = logits if self.exact else logits.float()
            labels = microbatch.labels.to(self.device)
            losses = F.cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction="none").view(
                labels.shape
            )
            sink.token_losses(losses, microbatch.labelled_tokens)
            (losses.sum() * (loss_scale / batch.num_labels)).backward()
            total += losses.sum().item()
            if self.cell.backend.accumulate_in_fp32:
                self._move_gradients(loss_scale)
        self._move_gradients(loss_scale)
        sink.loss(total / batch.num_labels)
        norm = torch.nn.utils.get_total_norm([master.grad for master in self.masters.values()]).item()
        sink.grad_norm(norm)
        return norm

    def _move_gradients(self, loss_scale: float) -> None:
        for name, parameter in self.parameters.items():
            master = self.masters[name]
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            if parameter.grad is not None:
                master.grad.add_(parameter.grad, alpha=1 / loss_scale)
            parameter.grad = None

    @torch.no_grad()
    def update(self, clip: float, norm: float) -> None:
        for master in self.masters.values():
            master.grad.mul_(min(1.0, clip / (norm + 1e-6)))
        self._optimizer.step()
        self._optimizer.zero_grad()
        for name, parameter in self.parameters.items():
            parameter.copy_(self.masters[name])


def extra_taps(cell: Cell, names: Mapping[str, object]) -> list[str]:
    """The HF modules that the backend's `taps` add to the usual ones."""
    wanted: dict[str, str] = {}
    for pattern in cell.backend.taps.values():
        if not (matched := match_taps({pattern: pattern}, names)):
            raise unknown("HF module in taps", pattern, (re.sub(r"\b\d+\b", "*", name) for name in names))
        wanted |= matched
    return [name for name in wanted if name not in cell.model.traits.tapped_modules]
