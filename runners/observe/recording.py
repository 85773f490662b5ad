"""Reads the pieces of one phase back, from all ranks."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from runners.declared.phases import phase_file
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.observe.storage import Unpacker


class Recording:
    """Tensors stay on disk until they are asked for."""

    def __init__(self) -> None:
        self._loaders: dict[Kind, dict[str, list[tuple[int, Callable[[], Piece]]]]]
        self._loaders = defaultdict(lambda: defaultdict(list))
        self._loaded: dict[tuple[Kind, str], list[tuple[int, Piece]]] = {}

    @classmethod
    def open(
        cls, folder: Path, phase: str, num_ranks: int = 1, first_tokens: Sequence[int] = ()
    ) -> "Recording":
        """`first_tokens` is for ranks that each number their own tokens from 0."""
        recording = cls()
        for rank in range(num_ranks):
            file, first = Unpacker(phase_file(folder, phase, rank)), first_tokens[rank] if first_tokens else 0
            for kind, name, offset, places in json.loads(file.metadata["pieces"]):
                load = partial(_load, file, name, tuple(offset), places, first)
                recording._loaders[Kind(kind)][name].append((rank, load))
        return recording

    @classmethod
    def of(cls, sink: Sink) -> "Recording":
        recording = cls()
        for kind, piece in sink.pieces:
            recording._loaders[kind][piece.name].append((0, partial(lambda same: same, piece)))
        return recording

    def names(self, kind: Kind) -> list[str]:
        return list(self._loaders[kind])

    def pieces(self, kind: Kind, name: str = "") -> list[tuple[int, Piece]]:
        """Each piece, with the rank that it came from."""
        if (kind, name) not in self._loaded:
            self._loaded[kind, name] = [(rank, load()) for rank, load in self._loaders[kind].get(name, [])]
        return self._loaded[kind, name]


def _load(file: Unpacker, name: str, offset: tuple[int, ...], places: list[Any], first_token: int) -> Piece:
    held, tokens = (place and file.get(place) for place in places[1:])
    if first_token and tokens is not None:
        tokens = tokens + first_token
    return Piece(name, file.get(places[0]), offset, held, tokens)
