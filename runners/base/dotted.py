"""Nested options, and the dotted paths that name their values, such as `zero_optimization.stage`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any


def flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value at any depth, with its dotted path. An empty section has no value."""
    for key, value in options.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(path: str, value: Any) -> dict[str, Any]:
    """The options that hold only `value`, at `path`."""
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def value_at(options: Any, path: str) -> Any:
    """The value or section at `path`, or None if there is none."""
    for key in path.split("."):
        options = options.get(key) if isinstance(options, dict) else None
    return options


def is_within(path: str, section: str) -> bool:
    """Whether `path` is `section` itself or lies under it."""
    return f"{path}.".startswith(f"{section}.")


def without_paths(options: Mapping[str, Any], paths: Collection[str], prefix: str = "") -> dict[str, Any]:
    """A copy of the options that lacks the values and sections at `paths`."""
    return {
        key: without_paths(value, paths, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in options.items()
        if f"{prefix}{key}" not in paths
    }


def merge_options(
    base: Mapping[str, Any], changes: Mapping[str, Any], *, null_removes: bool = False
) -> dict[str, Any]:
    """`base` with `changes` applied. Sections are merged key by key, and any other value is replaced.

    With `null_removes`, a null in `changes` removes an entry that `base` has.
    """
    merged = dict(base)
    for key, value in changes.items():
        if null_removes and value is None and key in merged:
            del merged[key]
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge_options(base[key], value, null_removes=null_removes)
        else:
            merged[key] = value
    return merged
