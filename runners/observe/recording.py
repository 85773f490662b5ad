"""Reads the pieces of one phase back, from all ranks."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open

from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.phases import phase_file


class Recording:
    """Tensors stay on disk until they are asked for."""

    def __init__(self) -> None:
        self._loaders: dict[Kind, dict[str, list[tuple[int, Callable[[], Piece]]]]]
        self._loaders = defaultdict(lambda: defaultdict(list))

    @classmethod
    def open(
        cls, folder: Path, phase: str, num_ranks: int = 1, first_tokens: Sequence[int] = ()
    ) -> "Recording":
        """`first_tokens` is for ranks that each number their own tokens from 0."""
        recording = cls()
        for rank in range(num_ranks):
            file = safe_open(phase_file(folder, phase, rank), "pt")
            keys, first = set(file.keys()), first_tokens[rank] if first_tokens else 0
            for number, (kind, name, offset, shape) in enumerate(json.loads(file.metadata()["pieces"])):
                load = partial(_load, file, keys, str(number), name, tuple(offset), shape, first)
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
        return [(rank, load()) for rank, load in self._loaders[kind].get(name, [])]


def _load(
    file: Any,
    keys: set[str],
    key: str,
    name: str,
    offset: tuple[int, ...],
    shape: list[int],
    first_token: int,
) -> Piece:
    extras = {
        field: file.get_tensor(f"{key}.{field}") for field in ("held", "tokens") if f"{key}.{field}" in keys
    }
    if first_token and "tokens" in extras:
        extras["tokens"] = extras["tokens"] + first_token
    return Piece(name, file.get_tensor(key).expand(shape), offset, **extras)
