"""The adapter for a model of the script's own class, whole or as a pipeline's stages."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from runners.backends.script.models.module_weights import ModuleWeights
from runners.backends.script.models.own_head import LateHead
from runners.backends.script.models.pipeline import Stages, watch_stages
from runners.backends.script.models.roots import find_root
from runners.backends.script.passes.context import ContextParts
from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.passes.rows import Inputs, argument_names
from runners.backends.script.passes.taps import tap_by_token
from runners.backends.script.passes.watch import PassWatch, Returned, as_hook
from runners.backends.script.steps.by_hand import local
from runners.backends.script.steps.stepping import Stepper
from runners.jobs.specs import ScriptJob
from runners.models.hf.wrapped_names import plain_modules, unwrapped
from runners.models.own.calls import Call, find_logits
from runners.observe.taps import Taps
from runners.recipe import CannotFollow
from runners.trace.records import HeldModel


class OwnAdapter:
    def __init__(self, job: ScriptJob, watch: PassWatch) -> None:
        self._traits, self._watch = job.cell.model.traits, watch
        exchange = Exchange(job.folder)
        self._context = ContextParts(job.cell.layout, exchange)
        self._of_head: list[Tensor] = []
        self.late_head: LateHead | None = None
        self._first_buffers: dict[str, Tensor] | None = None
        self._first_constants: dict[str, Any] = {}
        stop_looking = find_root(self._hook_root)
        watch_stages(self, exchange, stop_looking)

    def _hook_root(self, model: nn.Module, _outermost: nn.Module) -> None:
        def begin(_model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            self.begin(
                model, self.read_inputs(model, arguments, options) if torch.is_grad_enabled() else None
            )

        model.register_forward_pre_hook(as_hook(begin), with_kwargs=True)
        model.register_forward_hook(as_hook(lambda *call: self.end(call[-1])))

    def read_inputs(self, part: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Inputs:
        """The truth repeats the first call with other tokens, so any other change is refused."""
        names = argument_names(part)
        call = Call.of(names, arguments, options)
        inputs = self._context.inputs(call.inputs)
        if torch.is_grad_enabled():
            constants = call.constants(names)
            self._first_constants = self._first_constants or constants
            if changed := [
                name for name, first in self._first_constants.items() if constants.get(name) != first
            ]:
                raise CannotFollow(f"a model whose argument {changed[0]} changes from call to call")
        if inputs.held is None:
            _require_plain_documents(inputs, call.inputs)
        return inputs

    def begin(
        self, model: nn.Module, inputs: Inputs | None, microbatch: int | None = None, has_head: bool = True
    ) -> None:
        self._watch.has_model = True
        self._of_head.clear()
        self.late_head = None
        if self._watch.enters(model) and inputs:
            self._watch.begin(self, model, inputs, microbatch, has_head)
            self._require_same_buffers(model)

    def end(self, output: Any) -> None:
        if not (current := self._watch.current):
            return
        if not current.has_head:
            self._watch.see_hidden_states(next(part for part in tree_leaves(output) if part.requires_grad))
            return
        positions = current.inputs.own_positions
        shape = len(current.inputs.ids), len(positions), self._traits.vocab_size
        if not (logits := find_logits(output, self._of_head, shape)):
            if not self._of_head and getattr(output, "shape", ()) == (*shape[:2], self._traits.hidden_size):
                self.late_head = LateHead(self._watch, current, output)
                return
            raise CannotFollow(
                f"a model that gives no logits of the shape {list(shape)} in this layout. If the ranks split "
                "the vocabulary, it must give them as a DTensor"
            )
        self._watch.see_hidden_states(logits[0])
        self._watch.see_outputs(Returned(positions, logits=logits))
        self._of_head.clear()

    def tap(self, taps: Taps, model: nn.Module) -> None:
        modules = {name: module for part in _parts(model) for name, module in plain_modules(part).items()}
        tap_by_token(taps, modules, self._traits)
        if head := modules.get(self._traits.anatomy.head):
            head.register_forward_hook(as_hook(self._see_head))
        # accelerate turns autocast on inside the model's call.
        for name in {self._traits.anatomy.embedding, self._traits.anatomy.head} & modules.keys():
            modules[name].register_forward_pre_hook(as_hook(lambda *_: self._watch.see_autocast()))

    def _see_head(self, _head: nn.Module, given: tuple[Any, ...], logits: Tensor) -> None:
        if self.late_head:
            self.late_head.see_call(given[0], logits)
        else:
            self._of_head.append(logits)

    def open(self, model: nn.Module) -> "OwnWeights":
        return OwnWeights(model, self._traits.parameters)

    def _require_same_buffers(self, model: nn.Module) -> None:
        """The truth has those that the model had when it was built."""
        buffers = {
            f"{unwrapped(prefix)}.{name}".lstrip("."): local(buffer)
            for part in _parts(model)
            for prefix, module in part.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        if self._first_buffers is None:
            self._first_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        for name, first in self._first_buffers.items():
            if not buffers[name].equal(first.to(buffers[name].dtype)):
                raise CannotFollow(f"a model that changes its buffer {name} as it trains")


class OwnWeights(ModuleWeights):
    @property
    def details(self) -> dict[str, str]:
        return {"layer_spec": type(_parts(self.model)[0]).__name__}

    def named_tensors(self) -> Iterator[tuple[str, Any]]:
        first_names = self.described.first_names
        for part in _parts(self.model):
            for name, tensor in self.tensors_of(part):
                yield first_names.get(unwrapped(name), unwrapped(name)), tensor

    def describe(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        for name, shape in self.shapes.items():
            if name not in self.described:
                raise CannotFollow(f"the parameter {name}, which the model does not have on one rank")
            if shape != self.described[name].shape:
                raise CannotFollow(
                    f"a parameter that the script splits by hand: {name} has the shape {shape}, and on one "
                    f"rank {self.described[name].shape}. It follows DTensors, FSDP and ZeRO"
                )
        return self.held(stepper, autocasts).but(drawn=tuple(self.shapes))


def _require_plain_documents(inputs: Inputs, given: dict[str, Tensor]) -> None:
    """The truth gives each document a full causal mask, and positions from 0."""
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if positions is not None and positions.cpu()[..., 0].expand(len(inputs.ids))[inputs.is_real[:, 0]].any():
        raise CannotFollow("positions that do not start at 0")
    if mask is not None and mask.ndim == 4:
        document = inputs.starts_document.cumsum(-1).masked_fill(~inputs.is_real, -1)
        is_earlier = ((document[:, :, None] == document[:, None, :]) & inputs.is_real[:, :, None]).tril()
        if (is_earlier[:, None] & ~mask.cpu()).any():
            raise CannotFollow(
                "a mask that hides earlier tokens, as a window does, unless the model makes it"
            )


def _parts(model: nn.Module) -> list[nn.Module]:
    return list(model) if isinstance(model, Stages) else [model]
