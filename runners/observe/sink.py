"""The sink, to which a backend reports the tensors that it observes."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from runners.observe import spill
from runners.observe.pieces import Kind, Piece
from runners.observe.storage import Packer


class Sink:
    """Collects the pieces of one phase on one rank, and drops the kinds that no check needs.

    `tokens` is a microbatch's `tokens`, or the slice of it that this rank computed. The leading dimensions of
    `values` must match its shape. Positions where `tokens` is -1 are padding, and are dropped.
    """

    def __init__(self, kinds: Collection[Kind], outlined: Collection[Kind] = ()) -> None:
        """Of the kinds that are only `outlined`, it keeps where each piece lies, and not its values."""
        self._kinds, self._outlined = kinds, outlined
        self.num_positions = 0  # that have logits, with padding
        self.counts_products = True  # off for an optimizer's, which do not show the model's dtype
        self.pieces: list[tuple[Kind, Piece]] = []

    def wants(self, kind: Kind) -> bool:
        return kind in self._kinds or kind in self._outlined

    @contextmanager
    def numbering_from(self, first: int) -> Iterator[None]:
        """For a second batch in one phase. Its tokens get the numbers from `first` on."""
        num_earlier = len(self.pieces)
        yield
        self.pieces[num_earlier:] = [
            (kind, piece if piece.tokens is None else replace(piece, tokens=piece.tokens + first))
            for kind, piece in self.pieces[num_earlier:]
        ]

    def layer(self, name: str, values: Tensor, tokens: Tensor) -> None:
        self.by_token(Kind.LAYER, name, values, tokens)

    def logits(self, values: Tensor, tokens: Tensor, first_column: int = 0) -> None:
        self.num_positions += tokens.numel()
        self.by_token(Kind.LOGITS, "", values, tokens, first_column)

    def token_losses(self, values: Tensor, tokens: Tensor) -> None:
        """Pass the microbatch's `labelled_tokens` as `tokens`, so that unlabelled positions are dropped."""
        self.by_token(Kind.TOKEN_LOSS, "", values[..., None], tokens)

    def log_probs(self, values: Tensor, tokens: Tensor) -> None:
        """For a forward pass with no logits: each label's log-probability, at `labelled_tokens`."""
        self.token_losses(-values, tokens)

    def routing(self, name: str, counts: Tensor, tokens: Tensor) -> None:
        """`counts` says how often each token goes to each expert."""
        self.by_token(Kind.ROUTING, name, counts.float(), tokens)

    def loss(self, value: float | Tensor) -> None:
        """Report the whole batch's loss, which by default is the mean over its labelled tokens."""
        self._scalar(Kind.LOSS, value)

    def grad_norm(self, value: float | Tensor) -> None:
        """Report the gradient norm before clipping, with the loss scale divided out."""
        self._scalar(Kind.GRAD_NORM, value)

    def gradients(self, pieces: Iterable[Piece]) -> None:
        """Report the gradients after every reduction and before clipping, with the loss scale divided out."""
        self.extend(Kind.GRAD, pieces)

    def extend(self, kind: Kind, pieces: Iterable[Piece]) -> None:
        if not self.wants(kind):
            return
        for piece in pieces:
            if piece.tensor.numel():
                # A copy, because the engine may overwrite its buffer before the sink is saved.
                kept = (
                    spill.keep(piece.tensor)
                    if kind in self._kinds
                    else torch.zeros(()).expand(piece.tensor.shape)
                )
                self.pieces.append((kind, replace(piece, tensor=kept)))

    def by_token(self, kind: Kind, name: str, values: Tensor, tokens: Tensor, first_column: int = 0) -> None:
        if not self.wants(kind):
            return
        if values.shape[:-1] != tokens.shape:
            shapes = f"{tuple(values.shape)} for tokens of shape {tuple(tokens.shape)}"
            raise ValueError(f"{name or kind} has the shape {shapes}")
        real = tokens >= 0
        rows = values.detach().flatten(0, -2) if real.all() else values.detach()[real.to(values.device)]
        self.extend(kind, [Piece(name, rows, (0, first_column), tokens=tokens[real].cpu())])

    def _scalar(self, kind: Kind, value: float | Tensor) -> None:
        number = value.item() if isinstance(value, Tensor) else value
        self.extend(kind, [Piece("", torch.tensor([number], dtype=torch.float64))])

    def save(self, path: Path) -> None:
        packer, entries = Packer(), []
        for kind, piece in self.pieces:
            fields = [
                None if tensor is None else packer.add(tensor)
                for tensor in (piece.tensor, piece.held, piece.tokens)
            ]
            entries.append([kind, piece.name, [int(start) for start in piece.offset], fields])
        packer.save(path, {"pieces": json.dumps(entries)})
