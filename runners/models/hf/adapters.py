"""LoRA adapters through peft, and the job that lists their tensors. peft is optional, and imported late."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runners.cell import Computation, Model
from runners.errors import UsageError, summarize, unknown
from runners.generation import ADAPTER_FILE
from runners.jobs.specs import AdapterJob, AdapterParameters
from runners.models.hf.config import build_empty, load_config
from runners.models.hf.wrapped_names import plain_parameters
from runners.parameters import Parameter, Role

# peft's other ways to initialise an adapter, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")
_UNFOLLOWED_KEYS = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")


def why_not_followed(config: Mapping[str, Any]) -> str | None:
    """What the reference cannot follow in a peft config. Pass `vars`, as `to_dict` omits what peft tied."""
    if (config.get("peft_type") or "LORA") != "LORA":
        return f"an adapter of the type {config['peft_type']}"
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        return f"init_lora_weights={config['init_lora_weights']}, which changes the base model"
    # peft lays two parameters over one storage, so that each also gets the other's update.
    if config.get("target_modules_to_tie"):
        return "an adapter that ensure_weight_tying shares between the embedding and the head"
    return next((f"an adapter with {key}" for key in _UNFOLLOWED_KEYS if config.get(key)), None)


def add_adapter(model: nn.Module, config: Mapping[str, Any]) -> Any:
    """Change `model` in place, and return peft's wrapper. The caller sets the adapter's values."""
    import peft

    fixed = {"peft_type": "LORA", "lora_dropout": 0.0, "init_lora_weights": True, "inference_mode": False}
    fields = {**config, **fixed, "base_model_name_or_path": None}
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**fields), autocast_adapter_dtype=False)


def run(job: AdapterJob) -> None:
    assert job.model.adapter
    import peft

    config = job.model.adapter.config
    if reason := why_not_followed(config):
        raise UsageError(f"The truth cannot follow {reason}.")
    known_keys = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    unknown_keys = config.keys() - set(known_keys)
    if unknown_keys and "peft_version" not in config:  # a config that peft saved may be from a later release
        raise unknown("key of lora", min(unknown_keys), known_keys)
    model = build_empty(load_config(job.model), job.model.trust_remote_code)
    try:
        wrapper = add_adapter(model, config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft refuses the adapter: {summarize(error)[:300]}") from None
    if reason := why_not_followed(vars(wrapper.peft_config["default"])):
        raise UsageError(f"The truth cannot follow {reason}.")
    state = wrapper.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(wrapper, state, save_embedding_layers=False)
    stored_as = {id(tensor): key for key, tensor in saved.items()}
    base = job.model.traits.parameters
    added = {}
    for name, tensor in plain_parameters(model, base.first_names):
        if name not in base:
            parameter = describe_adapter(job.model, name, tensor.shape)
            added[name] = parameter.but(trains=tensor.requires_grad, stored_as=stored_as.get(id(tensor)))
    # With `bias`, peft also trains some biases of the base model, and an adapter's file stores them.
    if config.get("bias", "none") != "none":
        raise UsageError("The truth cannot follow an adapter that also trains the base model's biases.")
    AdapterParameters(parameters=added).write(job.folder / "adapter.json")


def describe_adapter(model: Model, name: str, shape: tuple[int, ...]) -> Parameter:
    layer = model.traits.anatomy.layer_of(name)
    local_name = model.traits.anatomy.local_name(name)
    return Parameter(shape=tuple(shape), role=Role.ADAPTER, layer=layer, local_name=local_name)


def adapter_weights(cell: Computation) -> dict[str, Tensor]:
    """The adapter's initial weights: those in its file, or random ones if it has none."""
    adapter = cell.model.adapter
    parameters = cell.model.traits.parameters
    names = parameters.with_role(Role.ADAPTER)
    if not adapter or not adapter.file:
        return {name: revealing_adapter(name, parameters[name].shape, cell.seed) for name in names}
    return read_adapter(cell.model, adapter.file)


def read_adapter(model: Model, file: Path) -> dict[str, Tensor]:
    parameters, stored, weights = model.traits.parameters, load_file(file), {}
    for name in parameters.with_role(Role.ADAPTER):
        key = parameters[name].stored_as or name
        shape = parameters[name].shape
        if key not in stored or tuple(stored[key].shape) != shape:
            raise UsageError(f"{file} has no {key} of the shape {shape}, which its config asks for.")
        weights[name] = stored.pop(key)
    if stored:
        raise UsageError(
            f"{file} also stores {min(stored)}, which is no part of the adapter that its config "
            "describes. Merge the adapter, and test the merged checkpoint."
        )
    return weights


def write_adapter(model: Model, weights: Mapping[str, Tensor], folder: Path) -> None:
    """As peft saves one, with the config's defaults and its patterns resolved."""
    assert model.adapter
    wrapper = add_adapter(build_empty(load_config(model), model.trust_remote_code), model.adapter.config)
    wrapper.peft_config["default"].save_pretrained(folder)
    parameters = model.traits.parameters
    names = parameters.with_role(Role.ADAPTER)
    stored = {parameters[name].stored_as or name: weights[name].contiguous() for name in names}
    save_file(stored, folder / ADAPTER_FILE, metadata={"format": "pt"})


def blank_adapter(model: Model) -> dict[str, Tensor]:
    """An adapter of NaN, for ranks that will reload it. They do get the base model, which is not saved."""
    parameters = model.traits.parameters
    names = parameters.with_role(Role.ADAPTER)
    return {name: torch.full(parameters[name].shape, torch.nan) for name in names}


def revealing_adapter(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Random values for an adapter's tensor. With peft's B = 0, it has no effect and A has no gradient."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    noise = torch.randn(shape, generator=generator)
    if len(shape) < 2:
        return (0.2 * noise + (0 if name.endswith("bias") else 1)).bfloat16()
    # B is small, so that pretrained weights still behave as such.
    return (noise / shape[-1] ** 0.5 * (0.05 if _is_second_factor(name) else 1)).bfloat16()


@torch.no_grad()
def reveal_new_adapters(model: nn.Module, seed: int) -> None:
    for name, parameter in plain_parameters(model, {}):
        if _is_second_factor(name) and not parameter.is_meta and parameter.numel() and not parameter.any():
            parameter.copy_(revealing_adapter(name, tuple(parameter.shape), seed))


def _is_second_factor(name: str) -> bool:
    """Whether it is the matrix that peft starts at 0."""
    return name.endswith((".lora_B.weight", ".lora_embedding_A"))


def merged_parameters(wrapper: Any, first_names: Mapping[str, str]) -> dict[str, Tensor]:
    """Merge the adapter into the model, which cannot train any further.

    A weight that the merge has untied keeps its own name.
    """
    return dict(plain_parameters(wrapper.merge_and_unload(), {name: name for name in first_names}))
