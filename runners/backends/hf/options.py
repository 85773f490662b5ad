"""Applies a backend file's options to a Hugging Face config, and refuses those that would do nothing."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from runners.backends.hf.fp8 import RECIPE_OPTION
from runners.backends.hf.spec import kernel_rules
from runners.backends.options.idle import apply_idle_rules, await_reads, note_unwitnessed, watch_fields
from runners.backends.options.refusals import contradiction, require_type_of, wrong_type
from runners.backends.protocol import Setup
from runners.errors import unknown

KERNEL_OPTIONS = ("attn_implementation", "experts_implementation")
CACHE_OPTION = "cache_implementation"


def apply_options(setup: Setup, config: PreTrainedConfig, options: Mapping[str, Any]) -> None:
    """Set each field, and expect the model to read every one whose value changes."""
    fields = config.to_dict()
    changed: list[str] = []
    for name, value in options.items():
        if name in KERNEL_OPTIONS:
            if not isinstance(value, str | dict | None):
                raise wrong_type(name, value, "the name of a kernel")
        elif name == CACHE_OPTION:
            if not setup.cell.wants("decode"):
                note_unwitnessed(setup, [name], "no check of the cell generates")
        elif name == RECIPE_OPTION:
            continue  # the conversion to fp8 reads it
        elif name not in fields:
            raise unknown("option", name, [*KERNEL_OPTIONS, CACHE_OPTION, RECIPE_OPTION, *fields])
        elif name == "dtype":
            dtype = setup.cell.dtype
            if value not in (None, "auto", dtype.name, dtype.torch_name, str(setup.dtype)):
                raise contradiction("dtype", value, "dtype", dtype.name)
        else:
            setattr(config, name, _merged(setup, name, getattr(config, name), value, changed))
    # The model reads these, and they still do nothing.
    rules = [
        ("use_cache", True, "only `decode` uses a cache, and it always does"),
        ("initializer_range", "initializer_range" in changed, "the weights are loaded, not initialised"),
        ("reorder_and_upcast_attn", options.get("attn_implementation") != "eager", "attention is not eager"),
    ]
    apply_idle_rules(setup, options, [*kernel_rules(setup.cell), *rules])
    changed = [path for path in changed if path != "use_cache"]
    await_reads(setup, changed, "the model")
    watch_fields(setup, type(config), (path for path in changed if "." not in path))


def _merged(setup: Setup, path: str, current: Any, value: Any, changed: list[str]) -> Any:
    require_type_of(current, path, value)
    if not (isinstance(current, dict) and isinstance(value, dict)):
        if value != current:
            changed.append(path)
        return value
    merged = _watched_section(setup, path, current)
    known = {*map(str, current), *(RopeParameters.__annotations__ if "rope_type" in current else ())}
    for key, child in value.items():
        # Some kinds of RoPE take keys that `RopeParameters` does not list. The watch judges those.
        if str(key) not in known and "rope_type" not in value:
            raise unknown("option", f"{path}.{key}", [f"{path}.{known_key}" for known_key in known])
        merged[key] = _merged(setup, f"{path}.{key}", current.get(key), child, changed)
    return merged


def _watched_section(setup: Setup, path: str, items: Mapping[str, Any]) -> dict[str, Any]:
    # A class for each section, since transformers deep-copies the config and the copies must report too.
    class Section(dict[str, Any]):
        def __getitem__(self, key: str) -> Any:
            setup.notes.read_options.add(f"{path}.{key}")
            return super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

    return Section(items)
