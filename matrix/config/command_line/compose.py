"""Has Hydra compose the settings of each job that a command line asks for."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from matrix.config.command_line.argv import CommandLine, quoted
from matrix.config.files.paths import CONF
from matrix.config.settings import Settings
from runners.base.schema import validate
from runners.errors import UsageError
from runners.privacy.secrets.declared import note_references

MAX_JOBS = 10_000
# These cannot vary between jobs, since a multirun has one folder, one set of reports and one exit code.
_SHARED = ("out", "dry_run", "resume", "require_all", "baseline", "shards")
# These settings only choose cells or how they are run. Varying any other gives different cells with the same
# axes, so its value becomes their `variant` and tells them apart.
_NOT_VARIANTS = ("axis", "sweep", "shard", "min_ranks", "max_ranks", "jobs", "timeout", "hydra")


@dataclass(frozen=True)
class JobRequest:
    """One job of a multirun, or the only one."""

    settings: Settings
    variant: str
    names_seed: bool = False  # `seed=` was typed, and so replaces the sweep's `seeds`


def compose_requests(line: CommandLine) -> list[JobRequest]:
    """One request for each job, in the order in which Hydra's sweeper numbers the jobs."""
    note_references(" ".join(line.overrides))
    choices = [_choices(text, line.multirun) for text in line.overrides]
    if math.prod(map(len, choices)) > MAX_JOBS:
        raise UsageError(f"That is over {MAX_JOBS:,} jobs. Put the axes in a sweep, and use shards=.")
    varies = [
        len(values) > 1 and not text.lstrip("+").startswith(_NOT_VARIANTS)
        for text, values in zip(line.overrides, choices, strict=True)
    ]
    return [
        JobRequest(
            compose_settings(line, list(job)),
            " ".join(word.lstrip("+") for word in itertools.compress(job, varies)),
            any(word.startswith("seed=") for word in job),
        )
        for job in itertools.product(*choices)
    ]


def _choices(text: str, multirun: bool) -> list[str]:
    """The override once for each of its values."""
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException:
        raise UsageError(
            f"Cannot read {text.lstrip('+')}. Lists are written [a,b], and text with spaces needs quotes."
        ) from None
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    if not multirun:
        raise UsageError(f"{override.key_or_group} has several values. Add -m to run a job for each.")
    if override.key_or_group in _SHARED:
        raise UsageError(f"All jobs of a multirun share {override.key_or_group}. Give it one value.")
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise UsageError(f"List the values of {override.key_or_group}, or give a range().")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if not values:
        raise UsageError(f"{key} has no values.")
    return [f"{key}={value}" for value in values]


def search_path(line: CommandLine) -> list[str]:
    """Lets Hydra find a user's own launcher presets."""
    folders = [quoted(f"file://{folder}") for folder in line.config_dirs if (folder / "hydra").is_dir()]
    return [f"hydra.searchpath=[{','.join(folders)}]"] if folders else []


@contextmanager
def own_hydra() -> Iterator[None]:
    """Sets aside the caller's `GlobalHydra`, since `matrix.run` may be called from a Hydra application."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def compose_settings(line: CommandLine, overrides: list[str]) -> Settings:
    try:
        with own_hydra(), initialize_config_dir(str(CONF), version_base="1.3"):
            config = compose("config", [*overrides, *search_path(line)])
        data = OmegaConf.to_container(config, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).split("Config search path")[0].strip()
        if "Could not" in message and "hydra/launcher" in message:
            message += "\nThe joblib and submitit launchers come with this package's extra, `launchers`."
        raise UsageError(message) from None
    return validate(Settings, data, "The command line")
