"""Describes a model of any class, from its tree of modules and from one forward pass."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runners.models.describe.anatomy import block_parts
from runners.models.describe.roles import role_of
from runners.models.hf.calls import is_norm, main_output
from runners.models.own.calls import find_logits
from runners.models.own.snapshot import Snapshot, without_recomputation
from runners.parameters import Parameter, ParameterSet, Role
from runners.recipe import CannotFollow
from runners.traits import OWN, Anatomy, Behaviour, Traits

_Outputs = dict[str, list[Any]]  # by module, in the order in which they first returned


def describe_own(snapshot: Snapshot) -> Traits:
    model, modules = snapshot.model, dict(snapshot.model.named_modules())
    ids = snapshot.call.inputs["input_ids"]
    ids = ids[:1].repeat(2 if ids.shape[1] != 2 else 3, 1)  # so that rows and positions can be told apart
    output, outputs, given_ids = _trial(snapshot, ids)
    if not given_ids:
        raise CannotFollow(f"{type(model).__name__}, which looks its tokens up in no nn.Embedding")
    embedding, blocks = given_ids[0], _blocks(modules)
    outside = [name for name in outputs if not name.startswith(f"{blocks}.") and name]
    num_tokens = len(modules[embedding].weight)
    heads = [name for name in outside if getattr(modules[name], "out_features", 0) >= num_tokens]
    if late_head := _late_head(modules, outputs, output, num_tokens):
        heads, output = [late_head], modules[late_head](output).detach()
    head = heads[-1] if heads else "logits"
    vocab_size = modules[head].out_features if heads else num_tokens
    if not find_logits(output, outputs.get(head, ()), (*ids.shape, vocab_size)):
        raise CannotFollow(
            f"{type(model).__name__}, whose call gives no logits of the shape [rows, length, {vocab_size}]. "
            "It must return them, or have a linear layer that does"
        )

    def has_row_for_each_token(name: str) -> bool:
        values = [main_output(value) for value in outputs.get(name, ())]
        return len(values) == 1 and isinstance(values[0], Tensor) and values[0].shape[:2] == ids.shape

    parts = []
    for number, block in enumerate(modules[blocks].children() if blocks else ()):
        roles = block_parts(block)
        parts.append(
            {name: roles[name] for name in roles if has_row_for_each_token(f"{blocks}.{number}.{name}")}
        )
        if has_row_for_each_token(f"{blocks}.{number}"):
            parts[-1][""] = Role.OTHER
    norms = [name for name in outside if is_norm(modules[name]) and has_row_for_each_token(name)]
    anatomy = Anatomy(
        embedding=embedding,
        blocks=blocks,
        router=None,
        final_norm=norms[-1] if norms else None,
        head=head,
        parts=tuple(parts),
    )
    parameters = _parameters(model, anatomy)
    return Traits.blank(OWN).but(
        num_layers=len(parts),
        hidden_size=modules[embedding].weight.shape[1],
        vocab_size=vocab_size,
        max_positions=ids.shape[1],
        num_parameters=sum(map(math.prod, parameters.shapes.values())),
        tied=any(parameter.tied_names for parameter in parameters.parameters.values()),
        anatomy=anatomy,
        parameters=parameters,
        behaviour=Behaviour(taps_first_block=False),
    )


@torch.no_grad()
def _trial(snapshot: Snapshot, ids: Tensor) -> tuple[Any, _Outputs, list[str]]:
    """The model's output, those of its modules, and the embeddings that were given the ids."""
    outputs: _Outputs = defaultdict(list)
    given_ids: list[str] = []

    def keep(name: str, module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        outputs[name].append(output)
        if isinstance(module, nn.Embedding) and given and given[0].flatten().tolist() in listed:
            given_ids.append(name)

    listed = [ids.flatten().tolist(), ids.T.flatten().tolist()]
    arguments, options = snapshot.call.for_tokens(ids)
    with ExitStack() as hooks:
        hooks.enter_context(without_recomputation())
        for name, module in snapshot.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        return snapshot.model.to(ids.device)(*arguments, **options), dict(outputs), given_ids


def _late_head(modules: dict[str, nn.Module], outputs: _Outputs, output: Any, num_tokens: int) -> str | None:
    """A model may return its hidden states, and leave the call of its head to a chunked loss."""
    heads = [name for name, module in modules.items() if getattr(module, "out_features", 0) >= num_tokens]
    idle = [name for name in heads if name not in outputs]
    if len(idle) != 1 or not isinstance(output, Tensor) or output.ndim != 3:
        return None
    return idle[0] if modules[idle[0]].in_features == output.shape[-1] < num_tokens else None


def _blocks(modules: dict[str, nn.Module]) -> str:
    """The largest module whose children are numbered from 0, and that lies in no other such."""
    lists: list[str] = []
    for name, module in modules.items():
        children = [child for child, _ in module.named_children()]
        is_list = name and children and children == list(map(str, range(len(children))))
        if is_list and not any(name.startswith(f"{outer}.") for outer in lists):
            lists.append(name)
    return max(lists, key=lambda name: sum(map(torch.numel, modules[name].parameters())), default="")


def _parameters(model: nn.Module, anatomy: Anatomy) -> ParameterSet:
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    described = {}
    for parameter, (name, *tied_names) in names_of.items():
        # Without RoPE, the true gradient of a key's bias is zero, so its error is sized by its weight's.
        weight = name.removesuffix("bias") + "weight"
        is_key_bias = name.endswith(".bias") and name.split(".")[-2] in ("k", "wk", "key", "k_proj")
        described[name] = Parameter(
            shape=tuple(parameter.shape),
            role=role_of(model, anatomy, name) if "expert" not in name.lower() else Role.MLP,
            layer=anatomy.layer_of(name),
            local_name=anatomy.local_name(name),
            tied_names=tuple(tied_names),
            trains=parameter.requires_grad,
            sized_with=(weight,) if is_key_bias else (),
            may_stay_whole=True,  # the script's own plan decides
        )
    return ParameterSet(parameters=described, buffers={}, base_prefix="")
