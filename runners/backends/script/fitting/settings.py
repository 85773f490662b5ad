"""Goes through a command's settings, wherever they are kept: its words, its config files and its objects.

Outputs are pointed at the scratch folder, and with `fit` the sizes and the dtype follow the rules.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from runners.backends.script.fitting.rules import Rules, is_half_switch
from runners.backends.script.hosting.host import Host
from runners.backends.script.hosting.outputs import is_output
from runners.base.records import write_atomically
from runners.confinement.places import entries
from runners.errors import first_few
from runners.notes import not_tested

_CONFIG_FILE = re.compile(r".*\.(ya?ml|json)")
_NAMES_A_CONFIG = re.compile(r"|c|.*(config|cfg|deepspeed|recipe).*")  # a data set may be JSON too
_EITHER_WAY = re.compile("project|work|metric|ckpt|checkpoint")  # such a folder may hold what is read
_MAX_CONFIG_BYTES = 1 << 20
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_PAIR = re.compile(r"([-+]{0,2}[A-Za-z][\w.-]*)=(.*)", re.DOTALL)


class Settings:
    def __init__(self, host: Host) -> None:
        self._host, self._rules = host, Rules(host)
        self._changes: dict[str, str] = {}
        self.had_half_switch = False  # the command computes in 16 bits, and in fp32 only for this cell

    @property
    def notes(self) -> list[str]:
        if not self._changes or self._host.rank:  # the others may read a config file that is cut already
            return []
        changes = first_few([f"{name} {change}" for name, change in self._changes.items()], 8)
        return [not_tested(f"These settings of {self._host.job.cell.backend.name} were cut: {changes}.")]

    def in_words(self, words: Sequence[str]) -> list[str]:
        """Takes `--name VALUE`, `--name=VALUE`, a switch such as `--bf16`, and Hydra's `group.name=VALUE`."""
        named = list(_named_values(words))
        beside = {_plain(name): _typed(text) for name, _, text in named if text}
        fitted = []
        for word, (name, prefix, text), following in zip(words, named, [*named[1:], None], strict=False):
            if text:
                value = _typed(text)
                new = self._adjusted(name, value, beside)
                fitted.append(word if new == value else prefix + _spelt_like(text, new))
                continue
            has_value = following and following[0] == name and following[2] and not following[1]
            if has_value or not (self._host.asks_for_fp32 and is_half_switch(_plain(name))):
                fitted.append(word)
            else:
                self.had_half_switch = True
        return fitted

    def in_object(self, settings: Any, section: str = "") -> bool:
        """Changes a mapping or an object's attributes in place, and returns whether it did.

        It goes into the mappings and the dataclasses among them.
        """
        fields = settings if isinstance(settings, MutableMapping) else _Attributes(settings)
        values = {name: fields[name] for name in list(fields) if isinstance(name, str)}
        beside = {_plain(name): value for name, value in values.items()}
        has_changed = False
        for name, value in values.items():
            if isinstance(value, MutableMapping) or hasattr(type(value), "__dataclass_fields__"):
                has_changed |= self.in_object(value, name)
            elif (
                isinstance(value, str | int)
                and (new := self._adjusted(name, value, beside, section)) != value
            ):
                fields[name], has_changed = new, True
        return has_changed

    def _adjusted(self, name: str, value: Any, beside: Mapping[str, Any], section: str = "") -> Any:
        plain = _plain(name)
        if isinstance(value, str) and value:
            may_be_input = not name.startswith("-") and _EITHER_WAY.search(plain) and os.path.exists(value)
            if is_output(name) and not may_be_input:
                return self._host.outputs.moved(value, name)
            if _CONFIG_FILE.fullmatch(value) and _NAMES_A_CONFIG.fullmatch(plain):
                return self._in_file(value)
        if plain == "enabled":  # as in DeepSpeed's `bf16: {enabled: true}`
            plain = f"{section}_enabled"
        new = self._rules.fitted(plain, value, beside)
        if type(value) is int and new != value and not plain.endswith(("workers", "proc", "processes")):
            self._changes.setdefault(plain, f"from {value} to {new}")
        return new

    def _in_file(self, given: str) -> str:
        """The path of the config file as the script is to read it. Theirs is never written to."""
        path = Path(os.path.abspath(os.path.expanduser(given)))
        is_json = path.suffix == ".json"
        try:
            if path.stat().st_size > _MAX_CONFIG_BYTES:
                return given
            content = (json.loads if is_json else yaml.safe_load)(path.read_bytes())
        except (OSError, ValueError, yaml.YAMLError):  # the script will say so, or has a reader of its own
            return given
        if not (isinstance(content, dict) and self.in_object(content)):
            return given
        view = self._host.view
        copy = view.shown(view.original(path)) or Path(self._host.outputs.stand_in(path))
        for neighbour in entries(path.parent) if copy.parent != path.parent else ():  # it may include one
            with suppress(FileExistsError):
                (copy.parent / neighbour.name).symlink_to(neighbour)
        write_atomically(copy, json.dumps(content) if is_json else yaml.safe_dump(content, sort_keys=False))
        return given if copy == path else str(copy)


class _Attributes:
    """An object's own attributes as a mapping, also where it has slots or is frozen."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        names = getattr(self._owner, "__dict__", None) or getattr(self._owner, "__dataclass_fields__", ())
        return (name for name in names if hasattr(self._owner, name))

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


def _named_values(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """For each word: its setting's name, what stands before the value in it, and the value, if it has one."""
    flag = ""
    for word in words:
        if pair := _PAIR.fullmatch(word):
            yield pair[1], f"{pair[1]}=", pair[2]
        elif _FLAG.fullmatch(word):
            yield word, "", ""
        else:
            yield flag, "", word
        flag = word if _FLAG.fullmatch(word) else ""


def _plain(name: str) -> str:
    return name.rpartition(".")[2].lstrip("-+").replace("-", "_").lower().removeprefix("parallelism_config_")


def _typed(text: str) -> Any:
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _spelt_like(text: str, value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) and text.islower() else str(value)
