"""A checkpoint of Qwen2-7B's true shape. It takes 15 GB of disk, under TMPDIR."""

import functools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.timing import Figure, time_python, time_sweep

_GIB = 1 << 30
_FORWARD = "weights", "layers", "logits"
_CELL = "dtype=bf16", "backend=megatron"


@functools.cache
def _checkpoint(scratch: Path) -> Path:
    time_python(["-m", "benchmarks.random_checkpoint", scratch / "qwen2-7b"])
    return scratch / "qwen2-7b"


def shards_of_7b(scratch: Path) -> Iterator[Figure]:
    model = _checkpoint(scratch)
    index = json.loads((model / "model.safetensors.index.json").read_text())
    shard = index["metadata"]["total_size"] / 2  # under either layout, but for the norms
    allowed = 1.25 * shard + _GIB
    for layout in ("tp2", "pp2"):
        peaks: defaultdict[str, int] = defaultdict(int)
        arguments = f"model={model}", f"layout={layout}", f"checks=[{','.join(_FORWARD)}]"
        watch = functools.partial(_watch_jobs, peaks)
        sweep = time_sweep(scratch, *_CELL, *arguments, "batch_size=2", "length=16", watch=watch, cache="7b")
        memory = ", ".join(f"{job} {peak / _GIB:.1f}" for job, peak in peaks.items())
        yield Figure(
            f"{layout} in {sweep.seconds:.0f} s; peak anonymous GiB: {memory} (a rank: {allowed / _GIB:.1f})",
            all(row["status"] == "pass" for row in sweep.rows)
            and 0 < max(peaks["rank0"], peaks["rank1"]) <= allowed,
        )


def defaults_of_7b(scratch: Path) -> Iterator[Figure]:
    sweep = time_sweep(scratch, *_CELL, f"model={_checkpoint(scratch)}")
    statuses = ", ".join(f"{n} {status}" for status, n in Counter(r["status"] for r in sweep.rows).items())
    reason = next((row["reason"] for row in sweep.rows if row["status"] == "skip"), "")
    yield Figure(
        f"the default input and checks in {sweep.seconds:.0f} s: {statuses}; {reason}",
        all(row["status"] == "pass" for row in sweep.rows if row["check"] in _FORWARD),
    )


def _watch_jobs(peaks: defaultdict[str, int], driver: psutil.Process) -> None:
    """A job goes by the name of its log."""
    for job in (job for parent in driver.children() for job in parent.children()):
        log = Path(f"/proc/{job.pid}/fd/1").resolve()
        anonymous = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
        if anonymous and "cells" in log.parts:
            peaks[log.stem] = max(peaks[log.stem], int(anonymous[1]) << 10)
