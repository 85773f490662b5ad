"""The command that runs one cell again."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from matrix.config.settings import Settings
from runners.cell import CHECKS, Cell
from runners.declared.check_specs import IDENTICAL
from runners.privacy.secrets.declared import as_setting

# The settings that can change a verdict, each with the default that need not be repeated.
_CARRIED = {
    "miniature": False,
    "depth": None,
    "against": None,
    "pip": None,
    "without": None,
    "known_faults": True,
    "checkpoint": None,
    "device": "auto",
    "seed": 0,
    "steps": 3,
    "lr": None,
    "new_tokens": 128,
    "batch_size": None,
    "length": None,
    "microbatches": None,
    "column": None,
    "reload_layout": None,
    "timeout": None,
    "trust_remote_code": False,
    "trust_pickles": False,
    "max_cpu_ranks": 16,
    "ranks_per_gpu": None,
}


def as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(repr(each) if ',' in each else each for each in value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def rerun_command(cell: Cell, settings: Settings, config_dirs: Sequence[Path]) -> str:
    command = ["python", "-m", "matrix"]
    for folder in config_dirs:
        command += [
            "--config-dir",
            str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder),
        ]
    words = [
        f"model={cell.model.name}",
        f"dtype={cell.dtype.name}",
        f"layout={cell.layout.name}",
        f"backend={cell.backend.name}",
    ]
    if cell.input.name != "random":
        words.append(f"input={cell.input.name}")
    if (checks := tuple(check for check in cell.checks if check != IDENTICAL)) != CHECKS:
        words.append(f"checks={as_typed(checks)}")
    settings = settings.but(seed=cell.seed)
    for key, default in _CARRIED.items():
        if (value := getattr(settings, key)) != default:
            words.append(f"{key}={as_typed(value)}")
    for precision, limits in settings.limits.items():
        words += [f"limits.{precision}.{name}={value:g}" for name, value in limits.items()]
    for check, tolerance in cell.tolerances.items():
        words += [f"tolerances.{check}.{name}={value:g}" for name, value in tolerance]
    pairs = (word.partition("=") for word in words)
    return shlex.join([*command, *(f"{key}={as_setting(value)}" for key, _, value in pairs)])
