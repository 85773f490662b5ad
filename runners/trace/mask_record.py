"""What a script's rank saw of the dropout masks that its backward passes drew again."""

from pathlib import Path

from runners.base.records import Record


class MaskRecord(Record):
    num_redrawn: int = 0
    others: tuple[str, ...] = ()  # for each mask that was not the first pass's, the module that drew it


def mask_file(folder: Path, rank: int) -> Path:
    return folder / f"masks{rank}.json"


def read_masks(folder: Path, num_ranks: int) -> list[MaskRecord]:
    return [MaskRecord.read(mask_file(folder, rank)) for rank in range(num_ranks)]
