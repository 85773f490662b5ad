"""Finds the options that DeepSpeed never looks up, since it ignores most unknown keys in silence."""

from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.deepspeed.options.option_effects import RECIPE_SECTIONS
from runners.backends.options.refusals import require_type_of
from runners.errors import unknown


class Watched(dict[str, Any]):
    """A section of the config that records each key that is looked up, with the default that came with it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.asked: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        self.asked.setdefault(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.setdefault(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        if self.asked.get(key) is None:
            self.asked[key] = default
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        """Makes `**section` look up each key. The class that takes them refuses unknown ones itself."""
        return super().__iter__()


def reject_unread(options: Mapping[str, Any], config: dict[str, Any], prefix: str = "") -> None:
    # Nothing is looked up in a section that pydantic takes whole, and pydantic refuses unknown keys itself.
    if not (asked := getattr(config, "asked", None)):
        return
    # The config lacks the options that the cell's settings stand in for.
    for key in [key for key in options if key in dict.keys(config)]:
        value = dict.get(config, key)
        path = f"{prefix}{key}"
        if key not in asked:
            raise unknown("DeepSpeed option", path, [f"{prefix}{name}" for name in asked])
        if path not in RECIPE_SECTIONS:
            require_type_of(asked[key], path, value)
            if isinstance(value, dict) and isinstance(options[key], dict):
                reject_unread(options[key], value, f"{path}.")
