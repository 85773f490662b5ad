"""The adapter for a transformers model: finds each one that a script builds, and reads its calls."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.backends.script.models.hf_model import WRAPPER, HfTrainedModel
from runners.backends.script.passes.rows import Inputs, by_name, kept_positions, shifted
from runners.backends.script.passes.watch import PassWatch, Returned, as_hook
from runners.backends.script.wrapping import around, ours
from runners.cell import Cell
from runners.models.hf.adapters import reveal_new_adapters
from runners.models.hf.taps import tap_hf_modules
from runners.models.hf.wrapped_names import plain_modules
from runners.observe.taps import Taps
from runners.recipe import CannotFollow

# This attribute holds a list, so that torch takes no notice of the module, and a deep copy finds its own.
_MODEL = "_matrix_model"


class HfAdapter:
    def __init__(self, cell: Cell, watch: PassWatch, may_reveal_adapters: Callable[[], bool]) -> None:
        self._traits, self._seed, self._watch = cell.model.traits, cell.seed, watch
        self._may_reveal_adapters = may_reveal_adapters
        watch.wanted = (
            f"It must load {{model}}, which is a {self._traits.model_type}, with transformers and in the "
            "process that it is started in. If it has a model class of its own, give model=own"
        )

        @around("post_init", PreTrainedModel)
        def see_each_new_model(original: Callable[..., None], model: nn.Module) -> None:
            original(model)
            self._see_model(model)

        if importlib.util.find_spec("peft"):
            self._hook_peft()

    def tap(self, taps: Taps, model: nn.Module) -> None:
        tap_hf_modules(taps, plain_modules(model), self._traits)

    def open(self, model: nn.Module) -> HfTrainedModel:
        return HfTrainedModel(model, self._traits.parameters)

    @ours
    def _see_model(self, model: nn.Module) -> None:
        anatomy, modules = self._traits.anatomy, dict(model.named_modules())
        is_whole = anatomy.stack in modules and anatomy.head in modules
        if not is_whole or model.config.model_type != self._traits.model_type:
            self._watch.other_models.append(type(model).__name__)
            return
        self._watch.has_model = True
        # The blocks' owner is hooked, since a fused loss may call it and skip the model's own `forward`.
        stack = modules[anatomy.stack]
        vars(stack)[_MODEL] = [model]
        stack.register_forward_pre_hook(as_hook(self._start), with_kwargs=True)
        stack.register_forward_hook(as_hook(lambda *call: self._watch.see_hidden_states(call[-1][0])))
        model.register_forward_hook(as_hook(self._see_output), with_kwargs=True)

    def _hook_peft(self) -> None:
        import peft

        @around("__init__", peft.PeftModel)
        def watch_new_wrapper(original: Callable[..., None], wrapper: Any, *rest: Any, **more: Any) -> None:
            original(wrapper, *rest, **more)
            self._see_wrapper(wrapper)

    @ours
    def _see_wrapper(self, wrapper: Any) -> None:
        """peft's wrapper calls the model's `forward` directly, which passes its hooks by."""
        vars(wrapper.get_base_model())[WRAPPER] = [wrapper]
        wrapper.register_forward_hook(as_hook(self._see_output), with_kwargs=True)
        if self._may_reveal_adapters():
            reveal_new_adapters(wrapper.get_base_model(), self._seed)

    def _start(self, stack: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        (model,) = vars(stack)[_MODEL]
        if not self._watch.enters(model):
            return
        named = by_name(stack, arguments, options)
        if named.get("input_ids") is None:
            raise CannotFollow("a model that is called with inputs_embeds in place of input_ids")
        self._watch.begin(self, model, Inputs.of(named))

    def _see_output(
        self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any
    ) -> None:
        if not (current := self._watch.current):
            return
        num_rows, length = current.inputs.ids.shape
        named = by_name(module, arguments, options)
        kept = kept_positions(named.get("logits_to_keep"), length)
        labels = self._shifted_labels(named)
        if not isinstance(output, Mapping):
            output = dict(zip(["loss", "logits"][labels is None :], output, strict=False))

        def found(name: str, fits: Callable[[Tensor], bool]) -> Tensor | None:
            value = output.get(name)
            return value if isinstance(value, Tensor) and fits(value) else None

        shape = num_rows, len(kept), self._traits.vocab_size
        returned = Returned(
            positions=kept,
            labels=labels,
            logits=found("logits", lambda logits: logits.shape == shape),
            log_probs=found("log_probs", lambda log_probs: log_probs.ndim == 2),  # TRL's fused head
            loss=found("loss", lambda loss: loss.numel() == 1),
            imbalance=found("aux_loss", lambda _: True),
        )
        self._watch.see_outputs(returned)

    def _shifted_labels(self, named: Mapping[str, Any]) -> Tensor | None:
        if named.get("shift_labels") is not None:
            return named["shift_labels"]
        labels = named.get("labels")
        if labels is None or self._traits.behaviour.loss_call == "mean_of_shifted":
            return labels
        return shifted(labels)
