"""Rewrites the command line into one that Hydra can parse.

Hydra takes `model=` for a config group once `conf/model/` exists, rejects paths with `=` or accents,
wants its flags first, and accepts a misspelt `+key=` in silence.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from matrix.config.settings import AXES, Settings
from runners.errors import UsageError, unknown

_KEYS = [*AXES, *(key for key in Settings.model_fields if key != "axis")]
_PATH_KEYS = ("out", "checkpoint", "baseline")
_LIST_KEYS = ("checks", "pip", "without", "column")
_ITEM = re.compile(r"""\s*(?:"[^"]*"|'[^']*')\s*(?=,|$)|[^,]+""")  # quotes keep a comma
_SECTIONS = ("sweep", "limits", "tolerances")
_SHORT_FLAGS = {"-m": "--multirun", "-cd": "--config-dir", "-h": "--help", "-c": "--cfg"}


@dataclass
class CommandLine:
    overrides: list[str] = field(default_factory=list)  # as Hydra takes them
    config_dirs: list[Path] = field(default_factory=list)
    multirun: bool = False
    wants_help: bool = False
    wants_settings: bool = False


def parse_command_line(arguments: Sequence[str]) -> CommandLine:
    line = CommandLine()
    overrides = []
    words = iter(arguments)
    for word in words:
        flag, _, value = word.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag)
        if not word.startswith("-"):
            overrides.append(word)
        elif flag == "--multirun":
            line.multirun = True
        elif flag == "--help":
            line.wants_help = True
        elif flag == "--config-dir":
            folder = value or next(words, "")
            if not folder or not Path(folder).expanduser().is_dir():
                raise UsageError(f"--config-dir needs a folder, and {folder!r} is not one.")
            line.config_dirs.append(Path(folder).expanduser().absolute())
        elif flag == "--cfg":
            if (value or next(words, "job")) != "job":
                raise UsageError("--cfg prints the settings of the job: write --cfg job.")
            line.wants_settings = True
        elif (setting := flag.lstrip("-").replace("-", "_")) in _KEYS:
            raise UsageError(f"Settings take no dashes: write {setting}=VALUE.")
        else:
            raise unknown("flag", flag, _SHORT_FLAGS.values())
    by_key = dict(_rewrite(word, line.multirun) for word in overrides)
    line.overrides = [f"{key}={value}" for key, value in by_key.items()]
    return line


def _rewrite(word: str, multirun: bool) -> tuple[str, str]:
    typed_key, has_value, value = (part.strip() for part in word.partition("="))
    key = typed_key.lstrip("+")
    if not has_value:
        raise UsageError(f"{word!r} is not of the form key=value. For a sweep, write +sweep={word}.")
    if key.startswith(("hydra.", "hydra/")):
        if not multirun:
            raise UsageError(f"{key} takes effect only with -m. To choose the results' folder, use out=.")
        if key == "hydra.sweep.dir":
            raise UsageError("Hydra's files go under the results' folder. Choose that with out=.")
        return typed_key, value
    head, is_nested, _ = key.partition(".")
    if head not in _KEYS or (is_nested and head not in _SECTIONS):
        raise unknown("setting", key, _KEYS)
    if not value:
        raise UsageError(f"{key}= has no value.")
    if key == "sweep":
        return "++sweep.name", _names(value, multirun)
    if key in AXES:
        return f"++axis.{key}", _names(value, multirun)
    if key == "against":
        return key, _names(value, multirun)
    if key in _PATH_KEYS:
        return key, value if value == "null" else quoted(_unquoted(value))
    if key in _LIST_KEYS or key.removeprefix("sweep.") in (*(f"{axis}s" for axis in AXES), "checks"):
        value = _names(value, multirun=False)
    return (f"++{key}" if is_nested else key), value


def _names(value: str, multirun: bool) -> str:
    """Quotes names for Hydra. `a,b` becomes a list, or under -m a job for each; `[a,b]` stays a list."""
    if value == "null" or (multirun and re.fullmatch(r"choice\(.*\)", value)):
        return value
    if value != _unquoted(value) or os.path.exists(value):
        return quoted(_unquoted(value))
    is_list = value.startswith("[") and value.endswith("]")
    items = map(str.strip, _ITEM.findall(value[1:-1] if is_list else value))
    names = [quoted(_unquoted(item)) for item in items if item]
    return ",".join(names) if not is_list and (multirun or len(names) == 1) else f"[{','.join(names)}]"


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def quoted(text: str) -> str:
    return QuotedString(text=text, quote=Quote.single).with_quotes()
