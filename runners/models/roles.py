"""Reads a model's `ParameterSet` off its tree of modules. No other code works out what a tensor is for."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from runners.parameters import Parameter, ParameterSet, Role
from runners.traits import Anatomy


def list_parameters(model: PreTrainedModel, anatomy: Anatomy) -> ParameterSet:
    """`model` is built in bf16, so that a tensor which its own code creates in fp32 stands out."""
    stored = model.state_dict().keys()
    persistent = [
        (name, each)
        for name, each in model.named_buffers(remove_duplicate=False)
        if name in stored and each.is_floating_point()
    ]
    return ParameterSet(
        parameters=_describe_all(model, anatomy, model.named_parameters(remove_duplicate=False)),
        buffers=_describe_all(model, anatomy, persistent),
        base_prefix=model.base_model_prefix,
    )


def _describe_all(
    model: nn.Module, anatomy: Anatomy, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, Parameter]:
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors:
        names_of[tensor].append(name)
    described = {}
    for tensor, (name, *tied_names) in names_of.items():
        layer = anatomy.layer_of(name)
        described[name] = Parameter(
            shape=tuple(tensor.shape),
            role=_role(model, anatomy, name),
            layer=layer,
            local_name=name if layer is None else name.removeprefix(f"{anatomy.blocks}.{layer}."),
            tied_names=tuple(tied_names),
            trains=tensor.requires_grad,
            fp32_under=_fp32_under(model, name, tensor),
            sized_with=_peers_of_key_bias(model, name),
        )
    return described


def _fp32_under(model: nn.Module, name: str, tensor: Tensor) -> tuple[str, ...]:
    def is_listed(attribute: str) -> bool:
        return any(re.search(glob.replace("*", ".*"), name) for glob in getattr(model, attribute, None) or ())

    # `from_pretrained` reads these two lists, which transformers has no public name for.
    if tensor.dtype == torch.float32 or is_listed("_keep_in_fp32_modules_strict"):
        return "bfloat16", "float16"
    return ("float16",) if is_listed("_keep_in_fp32_modules") else ()


def _role(model: nn.Module, anatomy: Anatomy, name: str) -> Role:
    """The innermost module with a known job decides, so that a norm inside the attention is a norm."""
    layer, path = anatomy.layer_of(name), name
    places = {anatomy.head: Role.HEAD}
    if layer is not None:
        inside = {anatomy.attention: Role.ATTENTION, anatomy.mlp: Role.MLP, anatomy.router: Role.ROUTER}
        places = {anatomy.inside(layer, module): role for module, role in inside.items()}
    while path := path.rpartition(".")[0]:
        if role := places.get(path) or _role_by_class(model.get_submodule(path)):
            return role
    return Role.OTHER


def _role_by_class(module: nn.Module) -> Role | None:
    """Goes by the class's name, since each family's norms and experts have no common base class."""
    if isinstance(module, nn.Embedding):
        return Role.EMBEDDING
    if "Norm" in type(module).__name__:
        return Role.NORM
    return Role.EXPERT if type(module).__name__.endswith("Experts") else None


def _peers_of_key_bias(model: nn.Module, name: str) -> tuple[str, ...]:
    if not name.endswith(".k_proj.bias"):
        return ()
    attention = name.removesuffix(".k_proj.bias")
    present = dict(model.get_submodule(attention).named_parameters(attention))
    return tuple(peer for letter in "qv" if (peer := f"{attention}.{letter}_proj.bias") in present)
