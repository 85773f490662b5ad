"""What a script's ranks tell the driver about the runs that should follow. Each mark is an empty file."""

from enum import StrEnum
from pathlib import Path


class Mark(StrEnum):
    MAY_NEED_TORCHRUN = "may_need_torchrun"  # as a plain process, it ended before it could be judged
    MAY_NEED_CUDA = "may_need_cuda"  # on a CPU, it failed at a call of CUDA
    RECOMPUTES_DROPOUT = "recomputes_dropout"  # it has dropout, and it recomputes activations
    FAILED_AFTER_TRAINING = "failed_after_training"  # when it was left to go on from its last step

    def leave_in(self, folder: Path) -> None:
        (folder / self).touch()

    def is_in(self, folder: Path) -> bool:
        return (folder / self).exists()
