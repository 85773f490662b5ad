"""Reads the documents and their labels off the tensors that a script gives its model."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runners.models.batch import IGNORED, Document, Picture, Row


@dataclass(frozen=True)
class Inputs:
    """Tensors of the shape [rows, length], on the CPU."""

    ids: Tensor
    is_real: Tensor
    starts_document: Tensor
    has_positions: bool
    held: Tensor | None = None  # under context parallelism, the positions that this rank computes
    pictures: Mapping[int, Picture] = field(default_factory=dict)  # by the flat index of its first token

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Inputs":
        """A document starts wherever any argument says so. Whether the model heeds that is what is tested."""
        ids = arguments["input_ids"].cpu().clone()
        is_real, starts = _read_mask(arguments.get("attention_mask"), ids)
        if (positions := arguments.get("position_ids")) is not None:
            positions = positions.cpu()[0] if positions.ndim == 3 else positions.cpu()
            starts[:, 1:] |= positions.expand_as(ids).diff() <= 0
            is_real = is_real & (positions >= 0)  # ms-swift pads a row with the position -1, and no mask
            starts[:, 1:] |= positions.expand_as(ids)[:, :-1] < 0
        if (offsets := arguments.get("cu_seq_lens_q")) is not None:
            starts.view(-1)[offsets[offsets < ids.numel()].long().cpu()] = True
        return cls(ids, is_real, is_real & (starts | (is_real.cumsum(-1) == 1)), positions is not None)

    def with_pictures(self, pictures: Sequence[Picture], token: int) -> "Inputs":
        is_picture = self.ids == token
        places = is_picture.flatten().nonzero()[:, 0].tolist()
        firsts = itertools.accumulate((picture.num_tokens for picture in pictures), initial=0)
        # The model itself refuses a call with too few places.
        placed = {places[first]: one for first, one in zip(firsts, pictures, strict=False) if places[first:]}
        # Qwen's positions stand still within a picture, which starts no document.
        is_inside = is_picture & F.pad(is_picture[:, :-1], (1, 0))
        return replace(self, pictures=placed, starts_document=self.starts_document & ~is_inside)

    @property
    def tokens(self) -> Tensor:
        """Each real position's number in this pass; -1 for padding."""
        return (self.is_real.flatten().cumsum(0).view_as(self.ids) - 1).masked_fill(~self.is_real, -1)

    @property
    def own_positions(self) -> Tensor:
        return torch.arange(self.ids.shape[1]) if self.held is None else self.held

    @property
    def next_ids(self) -> Tensor:
        return shifted(self.ids)

    def rows(self, targets: Tensor, rank: int, microbatch: int) -> list[Row]:
        rows = []
        places = torch.arange(self.ids.numel()).view_as(self.ids)
        for real, *fields in zip(self.is_real, self.ids, targets, self.starts_document, places, strict=True):
            ids, own, starts, flat = (values[real].tolist() for values in fields)
            edges = [*itertools.compress(itertools.count(), starts), len(ids)]
            documents = tuple(
                Document(
                    ids=ids[start:stop],
                    labels=own[start:stop],
                    pictures=[self.pictures[place] for place in flat[start:stop] if place in self.pictures],
                )
                for start, stop in itertools.pairwise(edges)
            )
            rows.append(Row(documents=documents, rank=rank, microbatch=microbatch))
        return rows


def _read_mask(mask: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Which positions are real, and which of them the mask cuts off from the one before."""
    starts = torch.zeros(ids.shape, dtype=torch.bool)
    if isinstance(mask, Mapping):  # one for each kind of layer
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor):
        return ~starts, starts
    mask = mask.cpu()
    if mask.ndim == 2:  # some collators number a row's documents 1, 2, 3
        starts[:, 1:] = (mask[:, 1:] != mask[:, :-1]) & (mask[:, :-1] != 0)
        return mask != 0, starts
    visible = (mask == 0 if mask.is_floating_point() else mask != 0)[:, 0].expand(len(ids), -1, -1)
    starts[:, 1:] = ~visible.diagonal(-1, 1, 2)
    return visible.diagonal(0, 1, 2).clone(), starts


def kept_positions(logits_to_keep: Tensor | int | None, length: int) -> Tensor:
    """The positions that get logits: so many of the last, or those that a tensor picks."""
    positions = torch.arange(length)
    if isinstance(logits_to_keep, Tensor):
        return positions[logits_to_keep.cpu()]
    return positions[-(logits_to_keep or 0) :]


def shifted(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def targets_from_gradient(gradient: Tensor, next_ids: Tensor) -> Tensor:
    """The labels of a loss that the script computes itself, from its gradient at the logits.

    For any function of a label's log-probability, the label's column is the one whose sign differs.
    """
    signed = gradient * gradient.sign().float().sum(-1, keepdim=True).sign().to(gradient.dtype)
    least, targets = (found.cpu() for found in signed.min(-1))
    # Where the label is all but certain, its column is 0, like those of the columns that underflowed.
    at_next = signed.gather(-1, next_ids.clamp(min=0)[..., None].to(signed.device))[..., 0].cpu()
    targets = next_ids.where((at_next == least) & (next_ids != IGNORED), targets)
    return targets.masked_fill(~gradient.any(-1).cpu(), IGNORED)


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def by_name(module: nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of the module."""
    return {**dict(zip(argument_names(module), arguments, strict=False)), **options}
