"""The arguments that run one cell again."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matrix.config.files.paths import CONF
from matrix.config.files.yaml_file import load_yaml
from matrix.config.settings import Settings
from runners.cell import CHECKS, Cell
from runners.declared.check_specs import IDENTICAL
from runners.privacy.secrets.declared import as_setting

_WRITTEN_APART = {"axis", "sweep", "checks", "limits", "tolerances"}
_CHOOSE_CELLS = {"shards", "shard", "min_ranks", "max_ranks", "dry_run", "resume", "fail_fast"}
_CHANGE_NO_VERDICT = {"out", "watch", "jobs", "require_all", "baseline", "dump", "cache_gib"}
_NOT_REPEATED = _WRITTEN_APART | _CHOOSE_CELLS | _CHANGE_NO_VERDICT


def as_typed(value: object) -> str:
    """A setting's value, as it is written on the command line."""
    if isinstance(value, tuple):
        return f"[{','.join(repr(item) if ',' in item else item for item in value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def rerun_arguments(cell: Cell, settings: Settings, config_dirs: Sequence[Path]) -> tuple[str, ...]:
    """The cell's axes, and the settings that can change its verdict and differ from their defaults."""
    values: dict[str, object] = {
        axis: getattr(cell, axis).name for axis in ("model", "dtype", "layout", "backend")
    }
    if cell.input.name != "random":
        values["input"] = cell.input.name
    checks = tuple(check for check in cell.checks if check != IDENTICAL)
    if checks != CHECKS:
        values["checks"] = checks
    own = settings.but(seed=cell.seed)
    values |= {key: value for key, value in own if key not in _NOT_REPEATED and value != _defaults()[key]}
    for precision, limits in settings.limits.items():
        values |= {f"limits.{precision}.{name}": f"{value:g}" for name, value in limits.items()}
    for check, tolerance in cell.tolerances.items():
        values |= {f"tolerances.{check}.{name}": f"{value:g}" for name, value in tolerance}
    arguments = []
    for folder in config_dirs:
        shortest = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        arguments += ["--config-dir", str(shortest)]
    return *arguments, *(f"{key}={as_setting(as_typed(value))}" for key, value in values.items())


@functools.cache
def _defaults() -> dict[str, Any]:
    return load_yaml(CONF / "config.yaml")
