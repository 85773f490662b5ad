"""Reads a model's `ParameterSet` off its tree of modules. No other code works out what a tensor is for."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.models.checkpoint.pretrained import stored_name_finder
from runners.models.hf.calls import is_norm
from runners.models.vision import family_of
from runners.parameters import Parameter, ParameterSet, Role
from runners.traits import Anatomy


def list_parameters(model: PreTrainedModel, anatomy: Anatomy) -> ParameterSet:
    """Describes a model that was built in bf16, in which a tensor that its code keeps in fp32 stands out."""
    stored = model.state_dict().keys()
    buffers = model.named_buffers(remove_duplicate=False)
    persistent = [(name, buffer) for name, buffer in buffers if name in stored and buffer.is_floating_point()]
    return ParameterSet(
        parameters=_describe_all(model, anatomy, model.named_parameters(remove_duplicate=False)),
        buffers=_describe_all(model, anatomy, persistent),
        base_prefix=model.base_model_prefix,
    )


def _describe_all(
    model: PreTrainedModel, anatomy: Anatomy, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, Parameter]:
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors:
        names_of[tensor].append(name)
    stored_name = stored_name_finder(model)
    described = {}
    for tensor, (name, *tied_names) in names_of.items():
        role = role_of(model, anatomy, name)
        described[name] = Parameter(
            shape=tuple(tensor.shape),
            role=role,
            layer=anatomy.layer_of(name),
            local_name=re.sub(r"\.\d+\.", ".*.", name) if role is Role.VISION else anatomy.local_name(name),
            tied_names=tuple(tied_names),
            trains=tensor.requires_grad,
            fp32_under=_fp32_under(model, name, tensor),
            sized_with=_peers_of_key_bias(model, name),
            stored_as=stored_name(name) if stored_name(name) != name else None,
            may_stay_whole=_may_stay_whole(model, name),
        )
    return described


def _may_stay_whole(model: PreTrainedModel, name: str) -> bool:
    owner = name.rpartition(".")[0]
    plan = model.config.get_text_config().base_model_tp_plan or {}
    split = [f"*.{glob}" for glob in plan if "*" in glob and re.search("colwise|rowwise", plan[glob])]
    if not split:
        return isinstance(model.get_submodule(owner), nn.Conv1d)
    return not any(fnmatchcase(owner, glob) or fnmatchcase(name, glob) for glob in split)


def _fp32_under(model: nn.Module, name: str, tensor: Tensor) -> tuple[str, ...]:
    def is_listed(attribute: str) -> bool:
        return any(re.search(glob.replace("*", ".*"), name) for glob in getattr(model, attribute, None) or ())

    # `from_pretrained` reads these two lists, which transformers has no public name for.
    if tensor.dtype == torch.float32 or is_listed("_keep_in_fp32_modules_strict"):
        return "bfloat16", "float16"
    return ("float16",) if is_listed("_keep_in_fp32_modules") else ()


def role_of(model: nn.Module, anatomy: Anatomy, name: str) -> Role:
    """The role of the innermost module that has one, so that a norm inside the attention is a norm."""
    if (family := family_of(getattr(model, "config", None))) and name.startswith(family.roots):
        return Role.VISION
    layer = anatomy.layer_of(name)
    places = {anatomy.head: Role.HEAD}
    if layer is not None:
        inside = anatomy.parts[layer] | ({anatomy.router: Role.ROUTER} if anatomy.router else {})
        places = {anatomy.inside(layer, module): role for module, role in inside.items()}
    path = name
    while "." in path:
        path = path.rpartition(".")[0]
        if role := places.get(path) or _role_by_class(model.get_submodule(path)):
            return role
    return Role.OTHER


def _role_by_class(module: nn.Module) -> Role | None:
    if isinstance(module, nn.Embedding):
        return Role.EMBEDDING
    if is_norm(module):
        return Role.NORM
    name = type(module).__name__
    return Role.EXPERT if name.endswith("Experts") and "Shared" not in name else None


def _peers_of_key_bias(model: nn.Module, name: str) -> tuple[str, ...]:
    if not name.endswith(".k_proj.bias"):
        return ()
    attention = name.removesuffix(".k_proj.bias")
    present = dict(model.get_submodule(attention).named_parameters(attention))
    return tuple(peer for peer in (f"{attention}.q_proj.bias", f"{attention}.v_proj.bias") if peer in present)
