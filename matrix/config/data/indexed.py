"""Megatron's indexed data sets: tokens in a .bin, and the documents' places in an .idx."""

import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from matrix.config.data.table import Row, Table
from matrix.config.files.text import check_row_size
from runners.errors import UsageError
from runners.models.checkpoint.files import refuse_pointer

INDEX_SIGNATURE = b"MMIDIDX\0\0"
# The signature, the version, the tokens' type, and the counts of sequences and of the documents' edges.
# After it come each sequence's length, each one's offset in bytes, and those edges.
_HEADER = struct.Struct("<9sQBQQ")
_TOKEN_TYPES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 6: "d", 7: "f", 8: "H"}


def is_prefix(path: Path) -> bool:
    """Whether it names a data set as Megatron's --data-path does."""
    return os.path.isfile(f"{path}.idx") and not path.exists()


def read_indexed(index_path: Path) -> Table:
    """A row for each document, with its sequences end to end."""
    tokens_path = index_path.with_suffix(".bin")
    if not tokens_path.is_file():
        raise UsageError(f"{index_path} is a Megatron index, and its tokens are missing: {tokens_path}.")
    refuse_pointer(tokens_path)
    with index_path.open("rb") as file:
        _, version, code, num_sequences, num_edges = _unpack(file, _HEADER.format, 0)
    if version != 1 or code not in _TOKEN_TYPES:
        raise UsageError(f"{index_path} is a Megatron index of a kind that is not read. Save it as Parquet.")
    token_type = _TOKEN_TYPES[code]
    offsets_at = _HEADER.size + 4 * num_sequences
    edges_at = offsets_at + 8 * num_sequences
    if index_path.stat().st_size < edges_at + 8 * num_edges:
        raise _damaged(index_path)

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        with index_path.open("rb") as index, tokens_path.open("rb") as tokens:
            for number in sorted(wanted):
                place = f"document {number + 1}"
                first, stop = _unpack(index, "<2q", edges_at + 8 * number)
                if not 0 <= first <= stop <= num_sequences:
                    raise _damaged(index_path)
                lengths = _unpack(index, f"<{stop - first}I", _HEADER.size + 4 * first)
                offsets = _unpack(index, f"<{stop - first}q", offsets_at + 8 * first)
                check_row_size(sum(lengths) * struct.calcsize(f"<{token_type}"), index_path, place)
                ids: list[int] = []
                for length, offset in zip(lengths, offsets, strict=True):
                    ids += _unpack(tokens, f"<{length}{token_type}", offset)
                yield place, ids

    return Table(max(0, num_edges - 1), fetch)


def _unpack(file: BinaryIO, layout: str, offset: int) -> tuple[int, ...]:
    try:
        file.seek(offset)
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except (struct.error, OSError):
        raise _damaged(Path(file.name)) from None


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path}, of a Megatron data set, is cut off or damaged. Copy it again.")
