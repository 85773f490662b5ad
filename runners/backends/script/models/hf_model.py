"""The weights of a transformers model in a script, also inside peft or a multimodal model."""

import json
from collections.abc import Iterator
from typing import Any

from torch import nn

from runners.backends.hf.dtensors import local_pieces, reshard
from runners.backends.script.models.fsdp import Shard
from runners.backends.script.models.hf_places import SCORE_HEAD, Places
from runners.backends.script.models.module_weights import ModuleWeights
from runners.backends.script.steps.stepping import Stepper
from runners.models.hf.adapters import merged_parameters, why_not_followed
from runners.models.hf.wrapped_names import plain_name, unwrapped
from runners.observe.pieces import Piece
from runners.parameters import Role
from runners.recipe import CannotFollow
from runners.trace.records import HeldModel
from runners.traits import Traits

# The attribute with peft's wrapper. It holds a list, so that torch takes no notice of the module.
WRAPPER = "_matrix_wrapper"


def wrapper_of(model: nn.Module) -> Any:
    """peft's, if the model has one."""
    return vars(model).get(WRAPPER, [None])[0]


class HfTrainedModel(ModuleWeights):
    def __init__(self, model: nn.Module, places: Places, traits: Traits) -> None:
        super().__init__(model, traits.parameters)
        self._places, self._head = places, traits.anatomy.head
        self._base = {
            alias: name
            for alias, name in self.described.first_names.items()
            if self.described[name].role is not Role.ADAPTER
        }
        if places.scores:
            self._base |= {name: name for name in (f"{SCORE_HEAD}.weight", f"{SCORE_HEAD}.bias")}
        self._adapter = _active_adapter(model)

    def named_tensors(self) -> Iterator[tuple[str, Shard]]:
        """Without those of other adapters and other towers."""
        others = set(getattr(self.model, "peft_config", ())) - {self._adapter}
        for name, shard in self.tensors_of(self.model, *filter(None, [wrapper_of(self.model)])):
            if in_truth := self._places.in_truth(unwrapped(name)):
                plain = plain_name(in_truth, self._base, self._adapter or "default")
                if plain in self._base or others.isdisjoint(name.split(".")):
                    yield plain, shard

    @property
    def details(self) -> dict[str, str]:
        return {"layer_spec": "transformers", "attention": str(self.model.config._attn_implementation)}

    def describe(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        """Raises `CannotFollow` unless it is the cell's model, but for its adapter, vocabulary and head."""
        shapes, config = self.shapes, self._adapter_config()
        if getattr(self.model, "is_quantized", False):
            raise CannotFollow("a model that stays quantized; load it with dequantize=True")
        changed = {name: shapes[name] for name in self._base if name in shapes and name not in self.described}
        for name in dict.fromkeys(name for name in self._base.values() if name in self.described):
            known, found = self.described[name], shapes.get(name)
            if found == known.shape or (self._places.scores and name.startswith(f"{self._head}.")):
                continue
            if not found or known.role not in (Role.EMBEDDING, Role.HEAD) or found[1:] != known.shape[1:]:
                what = f"has the shape {found}" if found else "is gone"
                raise CannotFollow(f"a script that changes the model, unless with model=own: {name} {what}")
            changed[name] = found
        added = {name: shape for name, shape in shapes.items() if name not in self._base}
        if added and not config:
            raise CannotFollow(
                f"a parameter that the script adds to the model, unless with model=own: {next(iter(added))}"
            )
        return self.held(stepper, autocasts).but(
            adapter=config,
            adapter_shapes=added,
            changed_shapes=changed,
            score_head=SCORE_HEAD if self._places.scores else None,
            drawn=tuple(changed),
        )

    def _adapter_config(self) -> dict[str, Any] | None:
        if not self._adapter:
            return None
        applied = self.model.peft_config[self._adapter]
        config = json.loads(json.dumps(applied.to_dict(), default=_plain))
        if reason := why_not_followed(vars(applied) | config):
            raise CannotFollow(reason)
        return config

    def weights(self, stepper: Stepper) -> Iterator[Piece]:
        yield from super().weights(stepper)
        for name, buffer in self.model.named_buffers():
            if (in_truth := self._places.in_truth(unwrapped(name))) in self.described.buffers:
                yield Piece(str(in_truth), buffer)

    def merged(self, stepper: Stepper) -> list[Piece]:
        """Empty unless the adapter is the only one in peft's own wrapper."""
        if not (wrapper := wrapper_of(self.model)) or len(self.model.peft_config) > 1:
            return []
        if stepper.zero_stage == 3:
            from runners.backends.deepspeed.drivers.reading import merged_pieces

            return merged_pieces(wrapper, self._base)
        reshard(self.model)
        merged = merged_parameters(wrapper, self._base)
        return [piece for name, weight in merged.items() for piece in local_pieces(name, weight)]


def _active_adapter(model: nn.Module) -> str | None:
    if not getattr(model, "peft_config", None):
        return None
    wrapper = wrapper_of(model)
    layers = (module.active_adapters for module in model.modules() if hasattr(module, "lora_A"))
    active = wrapper.active_adapters if wrapper else next(layers, list(model.peft_config))
    if len(active) != 1:
        raise CannotFollow(f"{len(active)} adapters at once")
    return active[0]


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
