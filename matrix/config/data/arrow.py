"""Parquet and Arrow files, and the folders that `save_to_disk` of `datasets` writes."""

import functools
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrix.config.data.table import Row, Table, size_of_values
from matrix.config.files.text import check_row_size, import_pyarrow, max_row_bytes, read_start, read_text
from runners.errors import UsageError
from runners.models.checkpoint.files import refuse_pointer

_SPLITS = "dataset_dict.json"
_STATE = "state.json"
SAVED_METADATA = (_SPLITS, _STATE, "dataset_info.json")
_PARQUET_BATCH_ROWS = 64


def read_parquet(path: Path) -> Table:
    with _reading(path, "Parquet") as pyarrow:
        # Without a buffer it reads a whole row group at once, which may be all of the file.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    batches = functools.partial(file.iter_batches, _PARQUET_BATCH_ROWS, use_threads=False)
    return _batched(path, "Parquet", file.metadata.num_rows, batches)


def read_arrow(path: Path) -> Table:
    def batches() -> Iterator[Any]:
        with pyarrow.memory_map(str(path)) as source:
            if read_start(path, 6) == b"ARROW1":
                file = pyarrow.ipc.open_file(source)
                yield from map(file.get_batch, range(file.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(source)

    with _reading(path, "Arrow") as pyarrow:
        return _batched(path, "Arrow", sum(map(len, batches())), batches)


def is_saved_data_set(folder: Path) -> bool:
    return (folder / _SPLITS).is_file() or (folder / _STATE).is_file()


def read_saved(folder: Path) -> Table:
    """Reads a folder that `save_to_disk` wrote. Of several splits, it takes `train`."""
    if not (folder / _SPLITS).is_file():
        return _joined(folder, folder)
    splits = _names_in(folder / _SPLITS, lambda listing: listing["splits"])
    if len(splits) != 1 and "train" not in splits:
        raise UsageError(
            f"{folder} has no split named train. Give the folder of one of: {', '.join(splits) or 'none'}."
        )
    split = "train" if "train" in splits else splits[0]
    return replace(_joined(folder, folder / split), split=split if splits[1:] else None)


def _names_in(path: Path, pick: Callable[[Any], Any]) -> list[str]:
    try:
        return list(map(str, pick(json.loads(read_text(path, 10)))))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is not as save_to_disk writes it. Save the data set again.") from None


def _joined(folder: Path, split: Path) -> Table:
    """The rows of the shards that `split` lists. `Dataset.map` leaves its own cache files beside them."""
    names = _names_in(split / _STATE, lambda state: [file["filename"] for file in state["_data_files"]])
    shards = [split / name for name in names]
    for shard in shards:
        refuse_pointer(shard)
    tables = [read_arrow(shard) for shard in shards]

    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        first = 0
        for shard, table in zip(shards, tables, strict=True):
            own = {index - first for index in wanted if first <= index < first + table.num_rows}
            if own:
                for place, row in table.fetch(own):
                    yield f"{place} of {shard.relative_to(folder)}", row
            first += table.num_rows

    return Table(sum(table.num_rows for table in tables), fetch)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[Any]:
    """Yields pyarrow, and turns its errors into short ones."""
    pyarrow = import_pyarrow(path)
    try:
        yield pyarrow
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read {path} as {kind}: it has text that is not UTF-8.") from None
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path} as {kind}: {' '.join(str(error).split())[:200]}") from None


def _batched(path: Path, kind: str, num_rows: int, batches: Callable[[], Iterator[Any]]) -> Table:
    def fetch(wanted: Collection[int]) -> Iterator[Row]:
        first = 0
        with _reading(path, kind):
            for batch in batches():
                for index in filter(wanted.__contains__, range(first, first + len(batch))):
                    place = f"row {index + 1}"
                    stored = batch.slice(index - first, 1)
                    row = stored.to_pylist()[0]
                    # A number may be stored in a quarter of the bytes that it counts for.
                    if 4 * stored.nbytes > max_row_bytes():
                        check_row_size(size_of_values(row), path, place)
                    yield place, {field.name: _decoded(row[field.name], field) for field in batch.schema}
                first += len(batch)

    return Table(num_rows, fetch)


def _decoded(value: Any, field: Any) -> Any:
    """The value that was stored, as it was before it got a column's type.

    `datasets` stores mappings with unequal keys as JSON text. Other writers give each of them every key.
    """
    kind = field.type
    if isinstance(value, str):
        # A pyarrow that does not know the type leaves its name in the metadata.
        stored_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
        return json.loads(value) if getattr(kind, "extension_name", stored_name) == "arrow.json" else value
    if isinstance(value, dict) and kind.num_fields:
        present = (child for child in kind if value[child.name] is not None)
        return {child.name: _decoded(value[child.name], child) for child in present}
    if isinstance(value, list) and hasattr(kind, "item_field"):  # a map
        return {key: _decoded(item, kind.item_field) for key, item in value}
    if isinstance(value, list) and value and hasattr(kind, "value_field") and not isinstance(value[0], int):
        return [_decoded(item, kind.value_field) for item in value]
    return value
