"""What a script's rank had before each step, in the runs that `reload` compares, and what it saved."""

from pathlib import Path

from runners.base.records import Record, digest
from runners.declared.runs import LEFT_BEHIND

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


class StartOfStep(Record):
    """No kernel's rounding comes between a checkpoint and these, so they are compared exactly."""

    random_state: int  # a checksum, from before its first forward pass
    weights: dict[str, int]  # a checksum of this rank's part of each
    masters: dict[str, int]
    # The size of each kind of the optimizers' state, such as `exp_avg`. It does not depend on how the state
    # is ordered, flattened or padded, which a load may change.
    moments: dict[str, float] = {}
    saved: dict[str, str] = {}  # on the first rank: what `saved_models` found


class ResumeRecord(Record):
    steps: tuple[StartOfStep, ...] = ()


def resume_file(folder: Path, rank: int) -> Path:
    return folder / f"resume{rank}.json"


def read_starts(folder: Path, num_ranks: int) -> list[tuple[StartOfStep, ...]]:
    """For each step, every rank's."""
    ranks = [ResumeRecord.read(resume_file(folder, rank)).steps for rank in range(num_ranks)]
    return list(zip(*ranks, strict=False))


def saved_models(scratch: Path) -> dict[str, str]:
    """The folders that `from_pretrained` would take, each with a mark that changes when it is saved again."""
    found = {}
    for config in (*scratch.rglob("config.json"), *scratch.rglob(ADAPTER_CONFIG)):
        folder = config.parent
        files = sorted(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))
        # A link leads to what the script was given, or to a cache.
        if written := [file.stat() for file in files if not file.is_symlink()]:
            found[str(folder.relative_to(scratch))] = digest([stat.st_mtime_ns for stat in written])
    return found


def saved_for_use(folder: Path) -> dict[Path, int]:
    """The models that the run in `folder` left, each with the number of steps that it had taken by then."""
    steps, left = ResumeRecord.read(resume_file(folder, 0)).steps, folder / LEFT_BEHIND
    return {
        left / name: next((n for n, step in enumerate(steps) if step.saved.get(name) == mark), len(steps))
        for name, mark in saved_models(left).items()
    }
