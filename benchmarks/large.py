"""Models of real size, and long inputs. They take tens of GB of disk, under TMPDIR."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.peaks import GIB, Peaks
from benchmarks.timing import Figure, time_python, time_sweep

_MEGATRON = "dtype=bf16", "backend=megatron"
_SMOLLM2 = "model=HuggingFaceTB/SmolLM2-135M-Instruct"
_BASELINE = "18960bb"


@contextmanager
def _checkpoint(scratch: Path, shape: str, *depth: int) -> Iterator[Path]:
    time_python(["-m", "benchmarks.random_checkpoint", shape, scratch / shape, *depth])
    yield scratch / shape
    shutil.rmtree(scratch / shape)


def _run(scratch: Path, arguments: Sequence[str], most_gib: int) -> Iterator[Figure]:
    sweep = time_sweep(scratch, *arguments, watch=(peaks := Peaks()).watch)
    passed = [row["check"] for row in sweep.rows if row["status"] == "pass"]
    yield Figure(
        f"{', '.join(passed)} pass in {sweep.seconds:.0f} s and {peaks.total / GIB:.1f} GiB ({most_gib})",
        peaks.total <= most_gib * GIB,
    )
    shutil.rmtree(sweep.out)
    yield peaks.against_estimates([*arguments, f"checks=[{','.join(passed)}]"])


def gradients_of_1_5b(scratch: Path) -> Iterator[Figure]:
    with _checkpoint(scratch, "qwen2.5-1.5b") as model:
        yield from _run(scratch, [f"model={model}", *_MEGATRON, "layout=pp2", "checks=[loss,grads]"], 24)


def two_blocks_of_7b(scratch: Path) -> Iterator[Figure]:
    with _checkpoint(scratch, "qwen2-7b", 2) as model:
        checks = "checks=[weights,layers,logits,loss,grads]"  # for a step, the engine itself needs 29 GiB
        yield from _run(scratch, [f"model={model}", *_MEGATRON, "depth=2", checks], 24)


def steps_of_a_pretrained_model(scratch: Path) -> Iterator[Figure]:
    time_sweep(scratch, _SMOLLM2, *_MEGATRON, "checks=[weights]")  # downloads it
    now = time_sweep(scratch, _SMOLLM2, *_MEGATRON, watch=(peaks := Peaks()).watch)
    print(f"       {now.seconds:.0f} s and {peaks.total / GIB:.1f} GiB; now for {_BASELINE}", flush=True)
    yield peaks.against_estimates([_SMOLLM2, *_MEGATRON])
    with _checked_out(_BASELINE, scratch / "baseline"):
        then = time_sweep(scratch, _SMOLLM2, *_MEGATRON, watch=(old_peaks := Peaks()).watch)
    gain = then.seconds / now.seconds
    times = f"{now.seconds:.0f} s, {then.seconds:.0f} s at {_BASELINE}"
    yield Figure(f"all checks in {times}: {gain:.2f} times faster (3)", gain >= 3)
    memory = f"{peaks.total / GIB:.1f} GiB, {old_peaks.total / GIB:.1f} GiB at {_BASELINE} (no more)"
    yield Figure(memory, peaks.total <= old_peaks.total)


@contextmanager
def _checked_out(commit: str, folder: Path) -> Iterator[None]:
    """Within it, `python -m matrix` is that commit's."""
    subprocess.run(
        ["git", "clone", "--quiet", "--no-checkout", Path(__file__).parents[1], folder], check=True
    )
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    with chdir(folder), patch.dict(os.environ, PYTHONPATH=str(folder)):
        yield


def long_input(scratch: Path) -> Iterator[Figure]:
    arguments = "backend=hf", "input=long", "batch_size=1", "checks=[logits]"
    yield from _run(scratch, [*arguments, "length=32768"], 8)
    # With a real vocabulary, the logits take more than the attention scores.
    yield from _run(scratch, [*arguments, "length=8192", _SMOLLM2, "depth=2"], 8)


def shards_of_7b(scratch: Path) -> Iterator[Figure]:
    with _checkpoint(scratch, "qwen2-7b") as model:
        index = json.loads((model / "model.safetensors.index.json").read_text())
        allowed = 1.25 * index["metadata"]["total_size"] / 2 + GIB  # under either layout, but for the norms
        for layout in ("tp2", "pp2"):
            arguments = (
                f"model={model}",
                f"layout={layout}",
                "checks=[weights,layers,logits]",
                "batch_size=2",
                "length=16",
            )
            sweep = time_sweep(scratch, *_MEGATRON, *arguments, watch=(peaks := Peaks()).watch, cache="7b")
            memory = ", ".join(f"{job} {peak / GIB:.1f}" for job, peak in peaks.by_job.items())
            yield Figure(
                f"{layout} in {sweep.seconds:.0f} s; peak GiB: {memory} (a rank: {allowed / GIB:.1f})",
                all(row["status"] == "pass" for row in sweep.rows)
                and 0 < max(peaks.by_job["rank0"], peaks.by_job["rank1"]) <= allowed,
            )


def defaults_of_7b(scratch: Path) -> Iterator[Figure]:
    with _checkpoint(scratch, "qwen2-7b") as model:
        yield from _run(scratch, [f"model={model}", *_MEGATRON, "checks=[weights,layers,logits]"], 24)
