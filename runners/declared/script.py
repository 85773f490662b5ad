"""A backend file's `script`."""

from pathlib import Path
from typing import ClassVar

from runners.base.records import Record


class Script(Record):
    """A user's training script. Its arguments may hold placeholders, such as `{model}`."""

    PLACEHOLDERS: ClassVar = (
        "model",
        "scratch",
        "config",
        "dtype",
        "torch_dtype",
        "bf16",
        "fp16",
        "ranks",
        "zero",
    )

    program: str  # a file, or with `is_module` what `python -m` would take
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    folder: Path  # the config folder
