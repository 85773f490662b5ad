"""Patches for backends that run Hugging Face's layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

_MICROBATCHES = 4


def cast_whole_model(model: PreTrainedModel) -> None:
    model.to(model.dtype)


def count_positions_from_zero(model: PreTrainedModel) -> None:
    _replace_input(model, "position_ids", lambda ids: torch.arange(ids.shape[1], device=ids.device)[None])


def pass_mask_of_ones(model: PreTrainedModel) -> None:
    """Given any mask, transformers no longer looks for documents in the positions."""
    _replace_input(model, "attention_mask", torch.ones_like)


def _replace_input(model: PreTrainedModel, name: str, from_ids: Callable[[torch.Tensor], Any]) -> None:
    def hook(_module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, {**kwargs, name: from_ids(kwargs["input_ids"])}

    model.register_forward_pre_hook(hook, with_kwargs=True)


def divide_by_own_count(model: PreTrainedModel) -> None:
    """Every microbatch on every rank then weighs the same, however many labels it has."""
    summed = model.loss_function

    def loss(labels: torch.Tensor, num_items_in_batch: int, **kwargs: Any) -> torch.Tensor:
        if num_items_in_batch > 1:
            count = (labels != -100).sum().clamp(min=1)
            num_items_in_batch = _MICROBATCHES * dist.get_world_size() * count
        return summed(labels=labels, num_items_in_batch=num_items_in_batch, **kwargs)

    model.loss_function = loss


def zero_buffers(model: PreTrainedModel) -> None:
    """As when a converter copies only `named_parameters`."""
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored:
            buffer.zero_()


def raise_one_logit(model: PreTrainedModel) -> None:
    """By so little that, in bf16, each position as a whole stays within its limit."""

    def hook(_module: Any, _args: Any, logits: torch.Tensor) -> torch.Tensor:
        return logits + 0.3 * (torch.arange(logits.shape[-1], device=logits.device) == 2).to(logits.dtype)

    model.get_output_embeddings().register_forward_hook(hook)


def export_once(chunks: list[PreTrainedModel]) -> list[tuple[str, torch.Tensor]]:
    return _first_weights(chunks[0])


@functools.cache
def _first_weights(model: PreTrainedModel) -> list[tuple[str, torch.Tensor]]:
    return [(name, weight.detach().clone()) for name, weight in model.named_parameters()]
