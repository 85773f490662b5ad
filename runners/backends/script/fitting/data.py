"""Cuts each data set that a script loads to its first rows, since every run would tokenize all of it."""

from collections.abc import Callable
from typing import Any

from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import around
from runners.notes import not_tested

_MAX_ROWS = 2000  # far more than a few steps take, since packing and filters use some up


def fit_datasets(datasets: Any, host: Host) -> None:
    def first_rows(loaded: Any) -> Any:
        if isinstance(loaded, datasets.DatasetDict):
            return datasets.DatasetDict({name: first_rows(split) for name, split in loaded.items()})
        if not isinstance(loaded, datasets.Dataset) or len(loaded) <= _MAX_ROWS:
            return loaded
        name = host.job.cell.backend.name
        host.note(not_tested(f"{name} drew its batches from the first {_MAX_ROWS:,} rows of its data."))
        return loaded.select(range(_MAX_ROWS))

    def load(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return first_rows(original(*arguments, **options))

    for name in ("load_dataset", "load_from_disk"):
        around(name, datasets)(load)

    # The script may count on rows that are now gone.
    @around("select", datasets.Dataset)
    def select_fewer(original: Callable[..., Any], rows: Any, indices: Any, *rest: Any, **more: Any) -> Any:
        if isinstance(indices, range) and indices.step == 1 and max(indices.start, indices.stop) > len(rows):
            indices = range(min(indices.start, len(rows) // 2), len(rows))
        elif isinstance(indices, list) and max(indices, default=0) >= len(rows):
            indices = [index % len(rows) for index in indices[: len(rows)]]
        return original(rows, indices, *rest, **more)

    @around("train_test_split", datasets.Dataset)
    def split_fewer(
        original: Callable[..., Any], rows: Any, test_size: Any = None, train_size: Any = None, **more: Any
    ) -> Any:
        if sum(size for size in (test_size, train_size) if isinstance(size, int)) >= max(
            len(rows), _MAX_ROWS // 2
        ):
            test_size, train_size = 0.1, None
        return original(rows, test_size, train_size, **more)
