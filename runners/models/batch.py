"""The batch that the reference and the ranks both read, and the microbatches that a rank makes of it."""

import base64
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runners.base.records import Record

IGNORED = -100


class Picture(Record):
    """A picture as its model takes it."""

    shape: tuple[int, ...]  # several are joined along the first dimension
    data: str  # the fp32 values, in base64
    num_tokens: int
    grid: tuple[int, ...] = ()  # of its patches, where the shape does not show that

    @classmethod
    def of(cls, pixels: Tensor, num_tokens: int, grid: Sequence[int] = ()) -> "Picture":
        data = base64.b64encode(pixels.detach().float().cpu().numpy().tobytes()).decode()
        return cls(shape=pixels.shape, data=data, num_tokens=num_tokens, grid=grid)

    @property
    def pixels(self) -> Tensor:
        return torch.frombuffer(bytearray(base64.b64decode(self.data)), dtype=torch.float32).view(self.shape)


class Document(Record):
    """One sequence of tokens. Attention never crosses from one document into another."""

    ids: tuple[int, ...]
    labels: tuple[int, ...]  # already shifted: for each position, the token that it must predict, or -100
    pictures: tuple[Picture, ...] = ()  # in the order of their tokens

    @property
    def content(self) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """What the model is given."""
        return self.ids, tuple(picture.data for picture in self.pictures)

    @classmethod
    def labelled_from(cls, ids: Sequence[int], first: int = 0) -> "Document":
        """A document in which each position from `first` on predicts the next token."""
        return cls(ids=ids, labels=[IGNORED] * first + [*ids[first + 1 :], IGNORED])


class Row(Record):
    """One row of a batch: a single document, or several that are packed end to end."""

    documents: tuple[Document, ...]
    pad_left: bool = False
    # Set only for a row that a script ran. Such rows are sorted by their data-parallel rank.
    rank: int | None = None
    microbatch: int | None = None
    fields: dict[str, float | tuple[float, ...]] = {}  # its share of the script's other tensors, by name


@dataclass(frozen=True)
class Microbatch:
    """The inputs and labels of one forward pass. Every tensor has the shape [rows, length]."""

    input_ids: Tensor
    position_ids: Tensor
    labels: Tensor  # already shifted: the target of this position, or -100
    tokens: Tensor  # each position's index in the whole batch; -1 for padding
    attention_mask: Tensor | None  # 0 for padding. None if there is none, and for packed rows
    pictures: tuple[Picture, ...] = ()  # row after row

    @property
    def labelled_tokens(self) -> Tensor:
        return self.tokens.masked_fill(self.labels == IGNORED, -1)

    def to(self, device: torch.device) -> "Microbatch":
        return self._map(lambda tensor: tensor.to(device))

    def at(self, positions: Tensor) -> "Microbatch":
        return self._map(lambda tensor: tensor[:, positions])

    def shard(self, rank: int, num_ranks: int) -> "Microbatch":
        """This rank's contiguous part of each row, for context parallelism."""
        return self._map(lambda tensor: tensor.chunk(num_ranks, dim=1)[rank].contiguous())

    def balanced_shard(self, rank: int, num_ranks: int) -> "Microbatch":
        """An early and a late part of each row, so that causal attention costs every rank the same."""
        own = (rank, 2 * num_ranks - 1 - rank)
        return self._map(lambda tensor: torch.cat([tensor.chunk(2 * num_ranks, 1)[part] for part in own], 1))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Microbatch":
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)


def visible_positions(position_ids: Tensor) -> Tensor:
    """The causal mask of packed rows, [rows, 1, query, key]. A document starts at each position 0."""
    document = (position_ids == 0).cumsum(-1)
    return (document[:, :, None] == document[:, None, :]).tril()[:, None]


# A document, with the index that its first token has in the whole batch.
_Placed = tuple[int, Document]


class Batch(Record):
    """The rows of one training step, over all ranks. Its tokens are numbered in order, without padding."""

    rows: tuple[Row, ...]
    packed: bool = False

    @property
    def documents(self) -> list[Document]:
        return [document for row in self.rows for document in row.documents]

    @property
    def num_tokens(self) -> int:
        return sum(len(document.ids) for document in self.documents)

    @property
    def num_labels(self) -> int:
        return sum(label != IGNORED for document in self.documents for label in document.labels)

    @property
    def labelled(self) -> Tensor:
        """Whether each token's prediction enters the loss, [tokens]."""
        return torch.tensor([label != IGNORED for document in self.documents for label in document.labels])

    def where(self, token: int) -> Tensor:
        """Whether each token is this one, [tokens]."""
        return torch.tensor([own == token for document in self.documents for own in document.ids])

    @property
    def is_recorded(self) -> bool:
        """Whether it was recorded from a script, which chose the tokens itself."""
        return self.rows[0].rank is not None

    def recorded_microbatches(self) -> dict[tuple[int, int], list[int]]:
        """The numbers of the tokens that a script ran, by rank and microbatch."""
        found: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row, placed in zip(self.rows, self._placed_rows(), strict=True):
            tokens = (start + i for start, document in placed for i in range(len(document.ids)))
            found[row.rank or 0, row.microbatch or 0] += tokens
        return found

    def microbatches(
        self, dp_rank: int = 0, dp: int = 1, count: int = 1, multiple_of: int = 1
    ) -> list[Microbatch]:
        """A data-parallel rank's share, as `count` microbatches of one shape. Empty rows fill any gap."""
        rows = self._placed_rows()
        length = _round_up(max(map(_length, rows)), multiple_of)
        own = [_lay_out(rows[i], length, self.rows[i].pad_left) for i in range(dp_rank, len(rows), dp)]
        size = math.ceil(len(rows) / (dp * count))
        own += [_lay_out([], length)] * (size * count - len(own))
        return [_stack(own[first : first + size], self.packed) for first in range(0, size * count, size)]

    def packed_microbatches(self, dp_rank: int, dp: int, count: int, multiple_of: int) -> list[Microbatch]:
        """A data-parallel rank's share, in which each microbatch is one row of documents end to end."""
        own = self._placed_rows()[dp_rank::dp]
        rows = [list(itertools.chain(*own[index::count])) for index in range(count)]
        return [_stack([_lay_out(row, _round_up(_length(row), multiple_of))], packed=True) for row in rows]

    def alone(self, max_rows: int, max_tokens: int, least_tokens: int = 0) -> list[Microbatch]:
        """Microbatches with each document in a row of its own, grouped by length so that none is padded.

        Short rows may be more than `max_rows`, up to `least_tokens`.
        """
        by_length = defaultdict(list)
        for placed in itertools.chain(*self._placed_rows()):
            by_length[_length([placed])].append(placed)
        microbatches = []
        for length, group in by_length.items():
            size = max(1, min(max(max_rows, least_tokens // length), max_tokens // length))
            for first in range(0, len(group), size):
                rows = [_lay_out([placed], length) for placed in group[first : first + size]]
                microbatches.append(_stack(rows, packed=False))
        return microbatches

    def _placed_rows(self) -> list[list[_Placed]]:
        starts = itertools.accumulate((len(document.ids) for document in self.documents), initial=0)
        return [[(next(starts), document) for document in row.documents] for row in self.rows]


def _length(row: Sequence[_Placed]) -> int:
    return sum(len(document.ids) for _, document in row)


def _round_up(length: int, multiple: int) -> int:
    return math.ceil(max(length, 2) / multiple) * multiple


class _LaidOut(NamedTuple):
    positions: list[tuple[int, ...]]  # for each, the five tensors of a Microbatch
    pictures: list[Picture]


def _lay_out(row: Sequence[_Placed], length: int, pad_left: bool = False) -> _LaidOut:
    """A padded row. Padding is one more document."""
    real = []
    for start, document in row:
        for position, (token, label) in enumerate(zip(document.ids, document.labels, strict=True)):
            real.append((token, position, label, start + position, 1))
    # The padding of an empty row is left unmasked, since a fully masked row gives NaN in some kernels.
    padding = [(0, position, IGNORED, -1, int(not row)) for position in range(length - len(real))]
    pictures = [picture for _, document in row for picture in document.pictures]
    return _LaidOut([*padding, *real] if pad_left else [*real, *padding], pictures)


def _stack(rows: Sequence[_LaidOut], packed: bool) -> Microbatch:
    fields = torch.tensor([row.positions for row in rows]).unbind(-1)
    ids, positions, labels, tokens, mask = (field.contiguous() for field in fields)
    pictures = tuple(picture for row in rows for picture in row.pictures)
    # transformers calls `find_packed_sequence_indices` on the positions only if `attention_mask` is None.
    return Microbatch(ids, positions, labels, tokens, None if packed or mask.all() else mask, pictures)
