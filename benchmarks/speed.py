"""A sweep against one cold torchrun for each cell."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Figure, Sweep, time_edits, time_python, time_sweep
from runners.layout import parse_layout

FIVE_CHECKS = "checks=[weights,layers,logits,loss,grads]"
_MODEL = "transformers.models.qwen2.modeling_qwen2"
_LIBRARIES = {
    "hf": (_MODEL,),
    "megatron": (_MODEL, "megatron.core.models.gpt"),
    "deepspeed": (_MODEL, "deepspeed"),
    "trainer": (_MODEL, "transformers.trainer", "datasets"),
}
_SIX_MODELS = "sweep.models=[qwen2,llama,llama_linear,mistral,qwen2_deep,gpt2]"


def first_sweep(scratch: Path) -> Iterator[Figure]:
    five = time_sweep(scratch, "+sweep=qwen2", FIVE_CHECKS)
    yield _against_torchrun(five, 20)
    eight = time_sweep(scratch, "+sweep=qwen2")
    ratio = eight.seconds / five.seconds
    yield Figure(f"all eight checks take {eight.seconds:.0f} s, {ratio:.2f} times five (2.5)", ratio <= 2.5)


def wide_sweep(scratch: Path) -> Iterator[Figure]:
    yield _against_torchrun(time_sweep(scratch, "+sweep=qwen2", _SIX_MODELS, FIVE_CHECKS), 25)


def after_an_edit(scratch: Path) -> Iterator[Figure]:
    (folder := scratch / "edited" / "backend").mkdir(parents=True)
    (folder / "ours.yaml").write_text("extends: megatron\npatches: {after_build: [our_patch.apply]}")
    arguments, edits = ("--config-dir", folder.parent, "backend=ours"), itertools.count()

    def edit() -> None:
        (folder.parent / "our_patch.py").write_text(f"def apply(model):\n    print({next(edits)})\n")

    def afresh() -> float:
        edit()
        return time_sweep(scratch, *arguments, cache="warm").seconds

    afresh()  # fills the cache
    baseline = min(afresh() for _ in range(3))
    seconds = min(time_edits(scratch, arguments, edit, cache="warm", count=3))
    text = (
        f"a cell in {seconds:.1f} s with watch=true, {baseline:.1f} s afresh: {seconds / baseline:.2f} times"
    )
    yield Figure(f"{text} (0.25)", seconds <= baseline / 4)


def _against_torchrun(sweep: Sweep, target: int) -> Figure:
    cells = sweep.cells_run
    baseline = sum(cold_start(row["backend"], parse_layout(row["layout"]).num_ranks) for row in cells)
    gain = baseline / sweep.seconds
    text = f"{len(cells)} cells in {sweep.seconds:.0f} s, torchrun {baseline:.0f} s: {gain:.1f} times faster"
    return Figure(f"{text} ({target})", gain >= target)


@functools.cache
def cold_start(backend: str, num_ranks: int) -> float:
    """Cells of one backend and size start alike, so each kind is timed for all: the faster of two tries."""
    script = Path(__file__).with_name("cold_start.py")
    command = "-m", "runners.launch.torchrun"
    env = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    arguments = *command, f"--nproc-per-node={num_ranks}", script, *_LIBRARIES[backend]
    seconds = min(time_python(arguments, None, **env) for _ in range(2))
    print(f"       torchrun, {backend} on {num_ranks}: {seconds:.1f} s", flush=True)
    return seconds
