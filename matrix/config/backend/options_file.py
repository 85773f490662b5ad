"""Loads the file that `options_file` names: JSON, YAML, or flags."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import hjson

from matrix.config.backend.shell_script import Word, as_mapping, scalar, script_words, split_words
from matrix.config.files.paths import find_path
from matrix.config.files.text import read_text
from matrix.config.files.yaml_file import MAX_MEGABYTES, load_yaml_data, with_environment
from runners.base.dotted import merge_options
from runners.base.records import digest
from runners.errors import UsageError
from runners.options_file import OptionsFile

_YAML_START = re.compile(r"---|%YAML|-(\s|$)|[\w.\"'-]+\s*:(\s|$)")


def load_options_file(backend_file: Path, typed: Any) -> OptionsFile:
    if not isinstance(typed, str) or not typed.strip():
        raise UsageError(f"{backend_file}: options_file takes the path of one file, not {typed!r}.")
    folders = [Path.cwd(), backend_file.parent, backend_file.parent.parent]
    # `backend/ours.yaml` may name an `ours.yaml` in the config folder.
    path = find_path(typed, folders, lambda place: place.is_file() and not place.samefile(backend_file))
    if not path:
        raise UsageError(
            f"{backend_file}: options_file: there is no file {typed} in the working folder, "
            f"in {backend_file.parent} or in {backend_file.parent.parent}."
        )
    try:
        content, conditional = _read(path)
    except RecursionError:
        raise UsageError(f"{path}: it nests without bound.") from None
    if not isinstance(content, dict) or not content:
        raise UsageError(f"{path} holds no options. Give JSON, YAML, or flags such as `--lr 1e-4`.")
    return OptionsFile(name=path.name, digest=digest(content), content=content, conditional=conditional)


def over_inherited_options(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The fields of a backend that put its file between the extended backend's `options` and its own."""
    if "options_file" not in own or not isinstance(base.get("options", {}), dict):
        return {}
    older = base["options_file"].inherited if "options_file" in base else {}
    inherited = merge_options(older, base.get("options", {}))
    return {"options": own.get("options", {}), "options_file": own["options_file"].but(inherited=inherited)}


def _read(path: Path) -> tuple[Any, tuple[str, ...]]:
    """The file's content, and the flags that a shell script gives only under some condition."""
    text = read_text(path, MAX_MEGABYTES)
    suffix = path.suffix.lower()
    start = next((line for line in map(str.lstrip, text.split("\n")) if line and line[0] != "#"), "")
    has_brackets = start.startswith(("{", "[", "//", "/*")) and suffix != ".sh"
    if suffix == ".json" or (has_brackets and suffix not in (".yaml", ".yml")):
        return _with_flags(_load_json(text, path), path), ()
    if has_brackets or _YAML_START.match(start):
        return _with_flags(with_environment(load_yaml_data(path, is_untyped=True), path), path), ()
    words = script_words(text, path)
    conditional = (word.text.partition("=")[0] for word in words if word.is_flag and word.is_conditional)
    return as_mapping(words, path), tuple(conditional)


def _load_json(text: str, path: Path) -> Any:
    """Parses with hjson, as DeepSpeed does, so comments and trailing commas are allowed."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UsageError(f"{path}: {key} is given twice. Keep one.")
        return dict(pairs)

    try:
        return hjson.loads(text, object_pairs_hook=unique)
    except hjson.HjsonDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (IndexError, OverflowError):  # hjson's answers to a file that ends early, and to 1e999
        raise UsageError(f"{path} is not valid JSON. Is a comment or a quote left open?") from None


def _with_flags(value: Any, path: Path) -> Any:
    """Turns each list or text of flags, at any depth, into a mapping."""
    if isinstance(value, dict):
        return {str(key): _under(str(key), child, path) for key, child in value.items()}
    if isinstance(value, str) and re.match(r"\s*--\w", value):
        return as_mapping(script_words(value, path), path)
    if not (isinstance(value, list) and value and re.match(r"(\{')?--\w", str(value[0]))):
        return value
    flags: dict[str, Any] = {}
    words: list[Word] = []
    for item in value:
        if isinstance(item, dict):
            flags |= _with_flags(item, path)
        else:
            words += split_words(item if isinstance(item, str) else json.dumps(item))
    return as_mapping(words, path) | flags


def _under(key: str, value: Any, path: Path) -> Any:
    """The value under a key. A flag's is read as on a command line, where a switch has no value."""
    if key.startswith("--") and isinstance(value, str | None):
        return True if value is None else scalar(value)
    return _with_flags(value, path)
