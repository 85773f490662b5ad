"""The adapter for a transformers model: finds each one that a script builds, and reads its calls."""

import importlib.util
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.backends.script.models.hf_model import WRAPPER, HfTrainedModel
from runners.backends.script.models.hf_places import Places
from runners.backends.script.passes.context import ContextParts
from runners.backends.script.passes.exchange import Exchange
from runners.backends.script.passes.rows import Inputs, by_name, kept_positions, shifted
from runners.backends.script.passes.taps import tap_by_token
from runners.backends.script.passes.watch import PassWatch, Returned, as_hook
from runners.backends.script.wrapping import around, ours
from runners.jobs.specs import ScriptJob
from runners.models.hf.adapters import reveal_new_adapters
from runners.models.hf.wrapped_names import plain_modules
from runners.models.vision import family_of
from runners.observe.taps import Taps
from runners.recipe import CannotFollow

# This attribute holds a list, so that torch takes no notice of the module, and a deep copy finds its own.
_MODEL = "_matrix_model"
_PLACES = "_matrix_places"
_START = "_matrix_start"  # the id of our hook before the blocks' owner


class HfAdapter:
    def __init__(self, job: ScriptJob, watch: PassWatch, may_reveal_adapters: Callable[[], bool]) -> None:
        self._traits, self._seed, self._watch = job.cell.model.traits, job.cell.seed, watch
        self._is_text_tower = bool(job.cell.model.tower_of)
        self._may_reveal_adapters = may_reveal_adapters
        self._context = ContextParts(job.cell.layout, Exchange(job.folder))
        self._causal_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._embedded: tuple[Tensor, Tensor] | None = (
            None  # the ids that were last looked up, and their rows
        )
        watch.wanted = (
            f"It must load a checkpoint with transformers, for which it gets a {self._traits.model_type}. "
            "If it has a model class of its own, give model=own"
        )

        @around("post_init", PreTrainedModel)
        def see_each_new_model(original: Callable[..., None], model: nn.Module) -> None:
            original(model)
            self._see_model(model)

        if job.cell.layout.cp > 1:
            _start_after_other_hooks()
        if importlib.util.find_spec("peft"):
            self._hook_peft()

    def tap(self, taps: Taps, model: nn.Module) -> None:
        places = vars(model)[_PLACES]
        modules = {places.in_truth(name): module for name, module in plain_modules(model).items()}
        tap_by_token(taps, modules, self._traits)

    def open(self, model: nn.Module) -> HfTrainedModel:
        return HfTrainedModel(model, vars(model)[_PLACES], self._traits)

    @ours
    def _see_model(self, model: nn.Module) -> None:
        if not (places := Places.of(model, self._traits)):
            self._watch.other_models.append(type(model).__name__)
            return
        self._watch.has_model = True
        # The blocks' owner is hooked, since a fused loss may call it and skip the model's own `forward`.
        vision = self._traits.vision
        stack = model.get_submodule(vision.owner if vision else places.stack[0])
        vars(stack)[_MODEL], vars(model)[_PLACES] = [model], places
        vars(stack)[_START] = stack.register_forward_pre_hook(as_hook(self._start), with_kwargs=True).id
        stack.register_forward_hook(as_hook(lambda *call: self._watch.see_hidden_states(call[-1][0])))
        if vision or places.stack[0] != places.stack[1]:  # the tokens may be looked up outside that module
            model.get_input_embeddings().register_forward_hook(as_hook(self._see_embedding))
        if places.scores:
            model.get_submodule(places.head[0]).register_forward_hook(as_hook(self._see_scores))
        else:
            self._causal_models.add(model)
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

    def _see_embedding(self, _module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> None:
        self._embedded = arguments[0], output

    def _start(self, stack: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        (model,) = vars(stack)[_MODEL]
        if vars(model)[_PLACES].scores and any(map(_trains, self._causal_models)):
            self._watch.current = (
                None  # a critic or a reward model beside the policy, which is what is judged
            )
            if torch.is_grad_enabled() and _trains(model):
                self._watch.critics.add(model)
            return
        if not self._watch.enters(model):
            return
        named = by_name(stack, arguments, options)
        if named.get("input_ids") is None:
            if not (self._embedded and self._embedded[1].equal(named["inputs_embeds"])):
                hint = "; if those hold pictures, add input=images" if self._is_text_tower else ""
                raise CannotFollow(f"a model that is given inputs_embeds in place of input_ids{hint}")
            named["input_ids"] = self._embedded[0]
        self._watch.begin(self, model, _with_pictures(self._context.inputs(named), model, named))

    def _see_scores(self, _head: nn.Module, _arguments: Any, scores: Tensor) -> None:
        if current := self._watch.current:
            self._watch.see_outputs(Returned(current.inputs.own_positions, logits=[scores], are_scores=True))

    def _see_output(
        self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any
    ) -> None:
        if not (current := self._watch.current) or not current.is_open:
            return
        held = current.inputs.own_positions
        named = by_name(module, arguments, options)
        kept = held[kept_positions(named.get("logits_to_keep"), len(held))]
        labels = self._shifted_labels(named)
        if not isinstance(output, Mapping):
            output = dict(zip(["loss", "logits"][labels is None :], output, strict=False))

        def found(name: str, fits: Callable[[Tensor], bool]) -> Tensor | None:
            value = output.get(name)
            return value if isinstance(value, Tensor) and fits(value) else None

        shape = len(current.inputs.ids), len(kept), current.model.config.get_text_config().vocab_size
        logits = found("logits", lambda logits: logits.shape == shape)
        returned = Returned(
            positions=kept,
            labels=labels,
            logits=() if logits is None else [logits],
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


def _with_pictures(inputs: Inputs, model: nn.Module, named: Mapping[str, Any]) -> Inputs:
    for name in ("pixel_values_videos", "mm_encoder_outputs"):
        if named.get(name) is not None:
            raise CannotFollow(f"a model that is given {name}")
    if named.get("pixel_values") is None or not (family := family_of(model.config)):
        return inputs
    return inputs.with_pictures(family.pictures(named), family.token)


def _start_after_other_hooks() -> None:
    """A framework may cut this rank's part out of each row in a hook of its own, as ms-swift does."""

    @around("register_forward_pre_hook", nn.Module)
    def keep_ours_last(original: Callable[..., Any], module: Any, *rest: Any, **more: Any) -> Any:
        handle = original(module, *rest, **more)
        if _START in vars(module):
            module._forward_pre_hooks.move_to_end(vars(module)[_START])  # torch can only put a hook first
        return handle


def _trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())
