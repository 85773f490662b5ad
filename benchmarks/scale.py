"""What the driver costs as a sweep grows."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import yaml

from benchmarks.timing import Figure, time_python, time_sweep
from matrix.running.out import cell_folder, read_plan, read_result
from runners.cell import cell_id

_FEW, _MANY = 100, 10_000
_BARE_IMPORT = "-c", "import torch; from transformers import Qwen2ForCausalLM"


def growth(scratch: Path) -> Iterator[Figure]:
    (few_seconds, few_bytes), (many_seconds, many_bytes) = (_grow(scratch, n) for n in (_FEW, 10 * _FEW))
    sizes = f"at {_FEW} cells and at {10 * _FEW}"
    yield Figure(
        f"a cell takes {few_seconds:.3f} s and {many_seconds:.3f} s {sizes} (within 10%)",
        many_seconds <= 1.1 * few_seconds,
    )
    yield Figure(
        f"the driver peaks at {few_bytes >> 20} MiB and {many_bytes >> 20} MiB {sizes} (within 20%)",
        many_bytes <= 1.2 * few_bytes,
    )


def _grow(scratch: Path, num_cells: int) -> tuple[float, int]:
    """Seconds a cell, without the start, which would favour the larger sweep; and the driver's peak."""
    peak = 0

    def watch(driver: psutil.Process) -> None:
        nonlocal peak
        peak = max(peak, driver.memory_info().rss)

    folder = _write_sweep(scratch / f"growth{num_cells}", num_cells)
    sweep = time_sweep(scratch, "--config-dir", folder, "+sweep=many", "checks=[layers,logits]", watch=watch)
    ends = sorted(path.stat().st_mtime for path in sweep.out.glob("cells/*/result.json"))
    return (ends[-1] - ends[0]) / (len(ends) - 1), peak


def _write_sweep(folder: Path, num_backends: int, **axes: list[str]) -> Path:
    names = [f"copy{number}" for number in range(num_backends)]
    for group in ("backend", "sweep"):
        (folder / group).mkdir(parents=True)
    for name in names:
        (folder / "backend" / f"{name}.yaml").write_text("extends: megatron")
    (folder / "sweep" / "many.yaml").write_text(yaml.safe_dump({"backends": names, **axes}))
    return folder


def paperwork(scratch: Path) -> Iterator[Figure]:
    limit = min(time_python(_BARE_IMPORT) for _ in range(3))
    work = {"a dry run of": _dry_run_seconds(scratch), "the reports from": _report_seconds(scratch)}
    for what, seconds in work.items():
        yield Figure(f"{what} {_MANY:,} cells: {seconds:.1f} s; the import: {limit:.1f} s", seconds < limit)


def _dry_run_seconds(scratch: Path) -> float:
    folder = _write_sweep(
        scratch / "dry",
        10,
        models=["qwen2", "llama", "gpt2", "mixtral", "qwen3"],
        dtypes=["fp32", "bf16"],
        layouts=[f"tp{tp}_pp{pp}_dp{dp}" for tp in range(1, 6) for pp in range(1, 6) for dp in (1, 2)],
        inputs=["random", "packed"],
    )
    arguments = "--config-dir", folder, "+sweep=many", "dry_run=true"
    return min(time_sweep(scratch, *arguments, cache="described").seconds for _ in range(4))


def _report_seconds(scratch: Path) -> float:
    """From copies of one real result with all eight checks, in a process of its own."""
    out = time_sweep(scratch, "layout=tp2").out
    plan = read_plan(out)
    result, cells = read_result(out, plan.cells[0], plan.run_id), []
    for number in range(_MANY):
        axes = result.axes.but(model=f"model{number // 100}", backend=f"backend{number % 100}")
        cells.append(planned := plan.cells[0].but(id=cell_id(axes), axes=axes))
        (folder := cell_folder(out, planned.id)).mkdir()
        result.but(id=planned.id, axes=axes).write(folder / "result.json")
    plan.but(cells=tuple(cells)).write(out / "plan.json")
    return min(time_python(["-m", "matrix.merge", out, "--out", out]) for _ in range(3))
