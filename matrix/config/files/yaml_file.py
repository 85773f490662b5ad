"""Loads one config file."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from matrix.config.files.text import read_text
from runners.errors import UsageError
from runners.privacy.rows.known import strings_in
from runners.privacy.secrets.declared import note_given, note_references

MAX_MEGABYTES = 1
MAX_VALUES = 1_000_000
# These patterns follow YAML 1.2. PyYAML's own follow 1.1, where `no` is False, `010` is 8 and `1e-4` is text.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": r"<<",
}
# The values under these keys go to an engine or a model unchecked, and there the text "no" would be true.
_UNTYPED_SECTIONS = ("options", "vary", "config")
_OLD_BOOLEANS = re.compile(r"yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_ENVIRONMENT = re.compile(r"\$\{oc\.env:[^{}$]*\}")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


for _kind, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def load_yaml(path: Path) -> dict[str, Any]:
    """A file of keys and values, with `${oc.env:NAME}` filled in."""
    data = with_environment(load_yaml_data(path), path)
    if not isinstance(data, dict | None):
        raise UsageError(f"{path} should hold lines of the form `key: value`.")
    note_given(strings_in(data.get("env") if data else None))
    return data or {}


def load_fields(path: Path) -> dict[str, Any]:
    return {key: value for key, value in load_yaml(path).items() if key != "description"}


def load_yaml_data(path: Path, is_untyped: bool = False) -> Any:
    """The value in a YAML file, with no variable filled in. `is_untyped` reads `no` as false throughout."""
    text = read_text(path, MAX_MEGABYTES)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is not None and _count_values(root, {}, path) > MAX_VALUES:
            raise UsageError(f"{path}: its aliases expand to over {MAX_VALUES:,} values.")
        _tag_old_booleans(root, is_untyped)
        return {} if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "\xa0" in text:
            hint += " The file has a non-breaking space; type a plain one."
        raise UsageError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise UsageError(f"{path}: it nests without bound. Does an alias refer to itself?") from None


def _count_values(node: yaml.Node, counted: dict[int, int], path: Path) -> int:
    """How large the data would be with every alias written out. Also refuses a repeated key."""
    if id(node) not in counted:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise UsageError(f"{path}, line {line}: {key.value} is given twice. Keep one.")
                seen.add(key.value)
        counted[id(node)] = 1 + sum(_count_values(child, counted, path) for child in children)
    return counted[id(node)]


def _tag_old_booleans(node: yaml.Node | None, is_untyped: bool) -> None:
    """Reads an unquoted `no` or `on` as YAML 1.1 does, but only as a value in an untyped section."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _tag_old_booleans(value, is_untyped or key.value in _UNTYPED_SECTIONS)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _tag_old_booleans(item, is_untyped)
    elif is_untyped and node and node.style is None and _OLD_BOOLEANS.fullmatch(node.value):
        node.tag = "tag:yaml.org,2002:bool"


def with_environment(value: Any, path: Path) -> Any:
    """Fills in `${oc.env:NAME}`. Other interpolations stay text: they can expand without bound."""
    if isinstance(value, dict):
        return {key: with_environment(child, path) for key, child in value.items()}
    if isinstance(value, list):
        return [with_environment(child, path) for child in value]
    if not isinstance(value, str):
        return value
    note_references(value)
    try:
        return _ENVIRONMENT.sub(lambda match: str(OmegaConf.create({"value": match[0]}).value), value)
    except OmegaConfBaseException as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}") from None
