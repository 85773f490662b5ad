"""Reads the call of a model whose `forward` may take anything, and finds the logits in what it returns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map, tree_unflatten

from runners.models.own.flex import causal_block_mask, dense_mask
from runners.recipe import CannotFollow

_ROLES = {
    "loss_mask": re.compile(r"(loss|label|target|completion|response|assistant|action).*(mask|weight)"),
    "attention_mask": re.compile(r"mask|bias"),
    "position_ids": re.compile(r"(^|_)pos(itions?)?(_|$)"),
    "labels": re.compile(r"label|target|^(y|tgt)$"),
}
_COUNT = re.compile(r"(num|n|total)_.*(items|tokens|labels)|denom|divisor")


@dataclass(frozen=True)
class Slot:
    """An argument that depends on the tokens. `role` is the name that transformers would give it."""

    role: str
    example: Tensor
    marks_padding: bool = False  # a mask that is true where there is no token
    is_in_blocks: bool = False  # FlexAttention's mask, of which `example` is the dense form

    def for_tokens(self, ids: Tensor) -> Tensor | BlockMask:
        """Its value for rows that are one document each, with no padding."""
        like, length = self.example, ids.shape[1]
        if self.is_in_blocks:
            return causal_block_mask(length, ids.device)
        if self.role in ("input_ids", "labels"):
            return ids.to(like.dtype)  # the model's own loss is not used, so any labels serve
        if self.role == "position_ids":
            positions = torch.arange(length, dtype=like.dtype, device=ids.device)
            return positions if like.ndim == 1 else positions.expand_as(ids)
        if self.role in ("attention_mask", "loss_mask"):
            return torch.full_like(ids, not self.marks_padding, dtype=like.dtype)
        is_visible = torch.ones(length, length, dtype=torch.bool, device=ids.device).tril()
        visible, hidden = _usual(like.diagonal(0, -2, -1)), _usual(like[..., 0, -1])
        if visible == hidden:  # the script's mask hides nothing, and a causal one must
            hidden = like.new_tensor(-torch.inf) if like.is_floating_point() else ~visible
        mask = torch.where(is_visible, visible.to(ids.device), hidden.to(ids.device))
        return mask if like.ndim == 2 else mask.expand(len(ids), *(1,) * (like.ndim - 3), length, length)


@dataclass(frozen=True)
class Call:
    """The arguments of one call, with a `Slot` for each tensor."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, names: Sequence[str], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> "Call":
        """`names` are those of the positional arguments."""
        given = tree_map(_as_dict, (arguments, dict(options)), is_leaf=_is_block_mask)
        leaves, structure = tree_flatten_with_path(given, is_leaf=_is_block_mask)
        named = [(_name(path, names), value) for path, value in leaves]
        tokens = [value for name, value in named if _is_tokens(value) and not _role(name)]
        if not tokens:
            raise CannotFollow("a model that is not called with token ids of the shape [rows, length]")
        return cls(*tree_unflatten([_slot(name, value, tokens[0]) for name, value in named], structure))

    @property
    def inputs(self) -> dict[str, Tensor]:
        """Its tensors as a transformers model would get them."""
        found = {}
        for slot in tree_leaves((self.arguments, self.options)):
            if not isinstance(slot, Slot):
                continue
            values = slot.example
            if slot.role in ("attention_mask", "square_mask") and "attention_mask" in found:
                raise CannotFollow("a model that is given two attention masks")
            if slot.role == "square_mask":
                is_visible = values == _usual(values.diagonal(0, -2, -1))
                num_rows = len(values) if values.ndim > 2 else 1
                found["attention_mask"] = is_visible.reshape(num_rows, -1, *values.shape[-2:])
            else:
                found[slot.role] = values == 0 if slot.marks_padding else values
        return found

    def constants(self, names: Sequence[str]) -> dict[str, Any]:
        """Its other arguments, by name. Counts that can only divide the loss are left out."""
        leaves, _ = tree_flatten_with_path((self.arguments, self.options))
        named = {_name(path, names): value for path, value in leaves if not isinstance(value, Slot)}
        plain = {name: value.item() if isinstance(value, Tensor) else value for name, value in named.items()}
        return {name: value for name, value in plain.items() if not _COUNT.search(name)}

    def for_tokens(self, ids: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def fill(value: Any) -> Any:
            return value.for_tokens(ids) if isinstance(value, Slot) else value

        return tree_map(fill, (self.arguments, self.options))


def has_tokens(*values: Any) -> bool:
    return any(map(_is_tokens, tree_leaves(tree_map(_as_dict, values))))


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.dtype in (torch.int32, torch.int64)


def _is_block_mask(value: Any) -> bool:
    return isinstance(value, BlockMask)


def _as_dict(value: Any) -> Any:
    """A tokenizer's batch is a mapping that torch does not look into."""
    return dict(value) if isinstance(value, Mapping) else value


def _name(path: Sequence[Any], positional: Sequence[str]) -> str:
    keys = [str(step.key) for step in path if hasattr(step, "key")]
    return keys[-1] if keys else next(iter(positional[path[1].idx :]), "")


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(name.lower())), None)


def _slot(name: str, value: Any, ids: Tensor) -> Any:
    if value is ids and not _role(name):
        return Slot("input_ids", ids)
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return value
    if _is_block_mask(value) and value.shape[1:] == (1, ids.shape[1], ids.shape[1]):
        return Slot("square_mask", dense_mask(value, len(ids)), is_in_blocks=True)
    if isinstance(value, Tensor):
        role, length = _role(name), ids.shape[1]
        if not value.ndim:
            return value
        if role == "position_ids" and value.shape[-1] == length and not value.is_floating_point():
            return Slot(role, value)
        if role and value.shape == ids.shape and not (role == "attention_mask" and _is_triangle(value)):
            return Slot(role, value, marks_padding="pad" in name and _marks_padding(name, value))
        if role == "attention_mask" and value.shape[-2:] == (length, length) and len(value.unique()) < 3:
            return Slot("square_mask", value)
    raise CannotFollow(
        f"the model's argument {name}. Beside token ids, it follows labels, positions and masks, as tensors "
        "whose names say so"
    )


def _marks_padding(name: str, mask: Tensor) -> bool:
    """Such a mask is made both ways round. A row that has one value throughout has no padding."""
    is_uniform = (mask == mask[:, :1]).all(-1)
    if is_uniform.any():
        return not mask[is_uniform][0, 0]
    if "key_padding" not in name:
        raise CannotFollow(f"the model's argument {name}, which may mark the padding or the tokens")
    return True


def _is_triangle(mask: Tensor) -> bool:
    """A batch with as many rows as positions could have either kind of mask."""
    is_square = mask.shape[0] == mask.shape[1] > 2
    return is_square and (mask == mask[0, 0]).equal(torch.ones_like(mask, dtype=torch.bool).tril())


def _usual(values: Tensor) -> Tensor:
    return values.flatten().cpu().mode().values


def find_logits(output: Any, of_head: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
    """The logits [rows, length, vocabulary], whole or in parts along the length. Empty if there are none.

    `of_head` are the head's outputs. They count if the model returns only its loss, or only a copy of them.
    """
    returned = _making_up(tree_leaves(tree_map(_as_dict, output)), shape)
    own = _making_up(of_head, shape)
    if len(own) != len(returned):
        return returned or own
    pairs = zip(own, returned, strict=True)
    is_copy = all(a is b or a.detach().flatten().to(b.dtype).equal(b.detach().flatten()) for a, b in pairs)
    return own if is_copy else returned


def _making_up(values: Sequence[Any], shape: Sequence[int]) -> list[Tensor]:
    num_rows, length, width = shape
    tensors = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    for tensor in tensors:
        if tensor.shape in (tuple(shape), (num_rows * length, width)):
            return [tensor]
    parts = [tensor for tensor in tensors if tensor.ndim == 3 and tensor.shape[::2] == (num_rows, width)]
    return parts if sum(part.shape[1] for part in parts) == length else []
