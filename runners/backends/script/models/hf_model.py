"""The weights of a transformers model in a script, also inside peft, DDP, FSDP2 or DeepSpeed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from runners.backends.hf.dtensors import local_pieces, reshard
from runners.backends.script.steps.stepping import Stepper
from runners.models.hf.adapters import merged_parameters, why_not_followed
from runners.models.hf.wrapped_names import plain_parameters, unwrapped
from runners.observe.pieces import Piece
from runners.parameters import ParameterSet, Role
from runners.recipe import CannotFollow
from runners.trace.records import HeldModel

# The attribute with peft's wrapper. It holds a list, so that torch takes no notice of the module.
WRAPPER = "_matrix_wrapper"


def wrapper_of(model: nn.Module) -> Any:
    """peft's, if the model has one."""
    return vars(model).get(WRAPPER, [None])[0]


class HfTrainedModel:
    def __init__(self, model: nn.Module, described: ParameterSet) -> None:
        self.model, self._described = model, described
        self._base = {
            alias: name
            for alias, name in described.first_names.items()
            if described[name].role is not Role.ADAPTER
        }
        self._adapter = _active_adapter(model)
        self._compute_dtypes = _fsdp_dtypes(model)

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that an optimizer updates. Where FSDP2 has left a weight gathered, it stays so."""
        shards = _fsdp_shards(self.model)
        found = plain_parameters(self.model, self._base, self._adapter or "default")
        return {name: shards.get(parameter, parameter) for name, parameter in found}

    @property
    def details(self) -> dict[str, str]:
        return {"layer_spec": "transformers", "attention": str(self.model.config._attn_implementation)}

    def describe(self, stepper: Stepper, autocasts: bool) -> HeldModel:
        """Raises `CannotFollow` unless it is the cell's model, with or without a LoRA adapter."""
        parameters, config = self.parameters, self._adapter_config()
        shapes = {
            name: tuple(getattr(parameter, "ds_shape", parameter.shape))
            for name, parameter in parameters.items()
        }
        if getattr(self.model, "is_quantized", False):
            raise CannotFollow("a quantized model")
        for name in dict.fromkeys(self._base.values()):
            if shapes.get(name) != self._described[name].shape:
                found = f"has the shape {shapes[name]}" if name in shapes else "is gone"
                raise CannotFollow(
                    f"a script that changes the model or flattens it, as FSDP1 does: {name} {found}"
                )
        added = {name: shape for name, shape in shapes.items() if name not in self._base}
        if added and not config:
            raise CannotFollow(f"a parameter that the script adds to the model, {next(iter(added))}")
        is_sharded = any(
            isinstance(parameter, DTensor) and not all(place.is_replicate() for place in parameter.placements)
            for parameter in parameters.values()
        )
        dtypes = {name: self._dtype(name, parameter) for name, parameter in parameters.items()}
        return HeldModel(
            adapter=config,
            adapter_shapes=added,
            trained=[name for name, parameter in parameters.items() if parameter.requires_grad],
            in_fp32=[name for name, dtype in dtypes.items() if dtype == torch.float32],
            autocasts=autocasts,
            zero_stage=(3 if is_sharded else 0) if stepper.zero_stage is None else stepper.zero_stage,
        )

    def _adapter_config(self) -> dict[str, Any] | None:
        if not self._adapter:
            return None
        applied = self.model.peft_config[self._adapter]
        config = json.loads(json.dumps(applied.to_dict(), default=_plain))
        if reason := why_not_followed(vars(applied) | config):
            raise CannotFollow(reason)
        return config

    def _dtype(self, name: str, parameter: nn.Parameter) -> torch.dtype:
        """The one that the forward pass sees."""
        owners = [prefix for prefix in self._compute_dtypes if name.startswith(prefix)]
        return (owners and self._compute_dtypes[max(owners, key=len)]) or parameter.dtype

    def weights(self, stepper: Stepper) -> Iterator[Piece]:
        for name, parameter in self.parameters.items():
            dtype = self._dtype(name, parameter)
            for piece in stepper.weight(name, parameter):
                yield replace(piece, tensor=piece.tensor.to(dtype))
        for name, buffer in self.model.named_buffers():
            if unwrapped(name) in self._described.buffers:
                yield Piece(unwrapped(name), buffer)

    def masters(self, stepper: Stepper) -> Iterator[Piece]:
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                yield from stepper.master(name, parameter)

    def gradients(self, stepper: Stepper) -> Iterator[Piece]:
        for name, parameter in self.parameters.items():
            yield from stepper.gradient(name, parameter)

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


def _fsdp_modules(model: nn.Module) -> dict[str, FSDPModule]:
    """By the prefix of their parameters' names."""
    modules = {f"{unwrapped(name)}.".lstrip("."): module for name, module in model.named_modules()}
    if isinstance(wrapper := wrapper_of(model), FSDPModule):
        modules[""] = wrapper
    return {prefix: module for prefix, module in modules.items() if isinstance(module, FSDPModule)}


def _fsdp_dtypes(model: nn.Module) -> Mapping[str, torch.dtype | None]:
    """What FSDP2 casts the weights under each prefix to. It has no public getter for its policy."""
    modules = _fsdp_modules(model).items()
    return {prefix: module._get_fsdp_state()._mp_policy.param_dtype for prefix, module in modules}


def _fsdp_shards(model: nn.Module) -> dict[nn.Parameter, nn.Parameter]:
    """The shard behind each gathered weight. FSDP2's only public way to it is to reshard."""
    shards = {}
    for module in _fsdp_modules(model).values():
        state = module._get_fsdp_state()
        # Older releases of torch have one group for each module.
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            for held in group.fsdp_params:
                shards[getattr(held._module_info.module, held._module_info.param_name)] = held.sharded_param
    return shards


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
