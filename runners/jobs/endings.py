"""The files in which each process of a job says how it ended."""

from pathlib import Path

from runners.base.records import Record


class Crash(Record):
    time: float
    message: str
    is_usage_error: bool


def crash_file(spec: Path, rank: int) -> Path:
    return spec.with_suffix(f".crash{rank}.json")


def done_file(spec: Path, rank: int) -> Path:
    return spec.with_suffix(f".done{rank}")
