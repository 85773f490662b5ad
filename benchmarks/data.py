"""How soon a run starts on a data set of 1 GB."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from benchmarks.timing import Figure, time_sweep

_BYTES = 10**9


def _write_lines(path: Path) -> None:
    """Short rows, since the time goes by their number."""
    rows = (
        {"prompt": f"Say {os.urandom(12).hex()}.", "completion": os.urandom(18).hex()} for _ in range(10_000)
    )
    block = "".join(json.dumps(row) + "\n" for row in rows)
    with path.open("w") as file:
        for _ in range(_BYTES // len(block) + 1):
            file.write(block)


def _write_parquet(path: Path) -> None:
    """One row group, which a plain reader would hold whole."""
    texts = pyarrow.array([os.urandom(125).hex() for _ in range(100_000)])
    table = pyarrow.table({"text": pyarrow.chunked_array([texts] * (_BYTES // 250 // len(texts)))})
    pyarrow.parquet.write_table(table, path, row_group_size=len(table), use_dictionary=False)


def large_files(scratch: Path) -> Iterator[Figure]:
    for name, write in {"data.jsonl": _write_lines, "data.parquet": _write_parquet}.items():
        write(path := scratch / name)
        yield _start(path, scratch)
        path.unlink()


def _start(path: Path, scratch: Path) -> Figure:
    peak, start = 0, time.time()

    def watch(driver: psutil.Process) -> None:
        nonlocal peak
        peak = max(peak, driver.memory_info().rss)

    sweep = time_sweep(scratch, f"input={path}", "backend=hf", "checks=[loss]", watch=watch)
    seconds = (sweep.out / "plan.json").stat().st_mtime - start
    return Figure(
        f"{path.name}, {path.stat().st_size / _BYTES:.2f} GB: its cell starts after {seconds:.0f} s (30), "
        f"the driver peaks at {peak >> 20} MiB (1,024)",
        seconds < 30 and peak < 1 << 30,
    )
