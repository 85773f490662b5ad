"""Rows that are tokens already: their labels, their padding, and the documents that are packed in them."""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

from matrix.config.data.table import BadRow
from runners.declared.prompts import Tokens

_IGNORED = -100
_LABEL_MASKS = ("completion_mask", "assistant_masks")
_NUMBERINGS = ("seq_idx", "segment_ids", "document_ids")  # each token has the number of its document
_LENGTH_COLUMNS = ("seq_lengths", "seq_lens")
OFFSET_COLUMNS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "seq_start_id")
_USUAL_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")
TOKEN_COLUMNS = _USUAL_COLUMNS + _LABEL_MASKS + _NUMBERINGS + _LENGTH_COLUMNS + OFFSET_COLUMNS


def is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def as_tokens(ids: Any, take: Callable[[str], Any] = lambda name: None) -> Tokens | None:
    """A row's tokens without its padding, or None if that is all. `take` gives its other columns."""
    ids = _numbers("input_ids", ids)

    def of_tokens(name: str) -> list[int] | None:
        values = take(name)
        if values is None:
            return None
        values = _numbers(name, values)
        if len(values) != len(ids):
            raise BadRow(f"it has {len(ids)} input_ids, but {len(values)} {name}.")
        return values

    labels = _labels(ids, of_tokens)
    mask = of_tokens("attention_mask")
    kept = list(itertools.compress(range(len(ids)), mask) if mask else range(len(ids)))
    if not kept:
        return None
    # A document starts wherever any column says so.
    starts = _starts_by_offsets(take, kept, len(ids))
    for numbers in filter(None, (mask, *map(of_tokens, _NUMBERINGS))):
        starts |= {n for n in range(1, len(kept)) if numbers[kept[n]] != numbers[kept[n - 1]]}
    if positions := of_tokens("position_ids"):
        starts |= {n for n in range(1, len(kept)) if positions[kept[n]] <= positions[kept[n - 1]]}
    kept_labels = [labels[i] for i in kept] if labels else None
    return _without_last_padding([ids[i] for i in kept], kept_labels, sorted(starts))


def _numbers(name: str, values: Any) -> list[int]:
    if isinstance(values, list) and not set(map(type, values)) <= {int}:
        may_be_true = name != "input_ids"
        are_whole = all(is_whole(value) or (may_be_true and type(value) is bool) for value in values)
        values = list(map(int, values)) if are_whole else None
    allowed = {_IGNORED} if name == "labels" else set()
    if not isinstance(values, list) or min(set(values) - allowed, default=0) < 0:
        raise BadRow(f"{name} is not a list of whole numbers from 0{', or -100' if allowed else ''}.")
    return values


def _labels(ids: list[int], of_tokens: Callable[[str], list[int] | None]) -> list[int] | None:
    """The row's `labels`, or else, as in TRL, the tokens that every mask marks."""
    if labels := of_tokens("labels"):
        return labels
    masks = list(filter(None, map(of_tokens, _LABEL_MASKS)))
    if not masks:
        return None
    return [token if all(marks) else _IGNORED for token, *marks in zip(ids, *masks, strict=True)]


def _starts_by_offsets(take: Callable[[str], Any], kept: list[int], num_ids: int) -> set[int]:
    """Where the columns of lengths and offsets start a document, as indices into `kept`."""
    starts: set[int] = set()
    for name in (*_LENGTH_COLUMNS, *OFFSET_COLUMNS):
        values = take(name)
        if values is None:
            continue
        offsets = _numbers(name, values if isinstance(values, list) else [values])
        if name in _LENGTH_COLUMNS:
            offsets = list(itertools.accumulate(offsets))
            if offsets[-1] not in (num_ids, len(kept)):
                raise BadRow(f"it has {num_ids} input_ids, but its {name} add up to {offsets[-1]}.")
        elif offsets != sorted(offsets) or offsets[-1] > num_ids:
            raise BadRow(f"{name} does not rise from 0 to at most its {num_ids} input_ids.")
        counts_padding = offsets[-1] != len(kept)
        starts.update(bisect.bisect_left(kept, offset) if counts_padding else offset for offset in offsets)
    return starts - {0, len(kept)}


def _without_last_padding(ids: list[int], labels: list[int] | None, starts: list[int]) -> Tokens:
    """Drops a packed row's unmasked padding, which looks like unlabelled documents of one token."""
    stop = len(ids)
    while starts and len(set(ids[starts[-1] : stop])) == 1:
        if set((labels or ids)[starts[-1] + 1 : stop]) - {_IGNORED}:
            break
        stop = starts.pop()
    return Tokens(ids=ids[:stop], labels=labels[:stop] if labels else None, starts=starts)
