"""Looks into a Hugging Face checkpoint's folder, and names what is wrong with it."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from matrix.config.files.text import read_text
from runners.errors import UsageError
from runners.models.checkpoint.files import INDEX, SINGLE_FILE, refuse_pointer, weight_files

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# A Trainer's output folder, one model of the Hub's cache, that cache, and HF_HOME.
_INNER_FOLDERS = ("*/", "snapshots/*/", "models--*/snapshots/*/", "hub/models--*/snapshots/*/")
_LISTED = 20


def checkpoint_inside(folder: Path) -> Path | None:
    """The one checkpoint in a folder that is none itself."""
    if not folder.is_dir() or _has_config(folder):
        return None
    found = [inner for pattern in _INNER_FOLDERS for inner in folder.glob(pattern) if _has_config(inner)]
    # The cache also has snapshots of which only the config was fetched.
    found = list(filter(_has_weights, found)) or found
    if len(found) > 1:
        names = sorted(
            map(str, found), key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
        )
        lines = [f"  model={name}" for name in names[-_LISTED:]]
        if len(names) > _LISTED:
            lines.append("  ...")
        raise UsageError("\n".join([f"{folder} holds {len(found)} checkpoints. Choose one:", *lines]))
    return found[0] if found else None


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (SINGLE_FILE, INDEX, ADAPTER_WEIGHTS))


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, 1))
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}.") from None


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise UsageError(
            f"{folder} has no config.json, so it is not a Hugging Face checkpoint. "
            "A Megatron one goes in checkpoint=."
        )
    refuse_pointer(path)
    config = read_json(path)
    if not isinstance(config, dict) or "model_type" not in config:
        raise UsageError(f"{path} has no model_type.")
    return config


def stored_keys(folder: Path, depth: int | None) -> list[str]:
    """The names of the stored tensors. Only the headers are read, which also shows a file that is cut off."""
    for path in folder.glob("tokenizer*"):
        refuse_pointer(path)
    keys = []
    for path in weight_files(folder, depth):
        refuse_pointer(path)
        try:
            with safe_open(path, "numpy") as file:
                keys += file.keys()
        except SafetensorError as error:
            raise UsageError(f"{path} is cut off or damaged ({error}). Download or save it again.") from None
    return keys
