"""Finds the Megatron distributed checkpoint that a path stands for, and refuses other formats by name."""

import json
from pathlib import Path

from matrix.config.files.text import read_text
from runners.errors import UsageError

_TRACKER = "latest_checkpointed_iteration.txt"
_OTHER_FORMATS = {
    "config.json": "a Hugging Face checkpoint, which goes in model=",
    "mp_rank_*_model_states.pt": "a DeepSpeed checkpoint",
    "global_step*": "a DeepSpeed checkpoint",
    "mp_rank_*": "in Megatron's legacy torch format",
    "weights/metadata.json": "a NeMo checkpoint, whose tensors are in weights/",
    ".metadata": "a plain torch distributed checkpoint, such as fsdp_dtensor",
}
_WANTED = "Give the folder of a Megatron checkpoint in the torch_dist format, or the parent of its iter_*."


def locate_checkpoint(path: Path) -> Path:
    path = path.expanduser().absolute()
    if not path.is_dir():
        raise UsageError(
            f"checkpoint: {path} {'is a file' if path.exists() else 'does not exist'}. {_WANTED}"
        )
    folder = _latest_iteration(path)
    if not (folder / "metadata.json").is_file():
        found = (name for pattern, name in _OTHER_FORMATS.items() if any(folder.glob(pattern)))
        raise UsageError(f"checkpoint: {folder} is {next(found, 'not a checkpoint')}. {_WANTED}")
    try:
        kind = json.loads(read_text(folder / "metadata.json", 1))["sharded_backend"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"checkpoint: {folder / 'metadata.json'} is damaged. Save it again.") from None
    if kind != "torch_dist":
        raise UsageError(f"checkpoint: {folder} is in the {kind} format. {_WANTED}")
    if not (folder / ".metadata").is_file():
        raise UsageError(f"checkpoint: {folder} has no .metadata. Was it copied without its hidden files?")
    return folder


def _latest_iteration(path: Path) -> Path:
    if not (path / _TRACKER).is_file():
        return max(path.glob("iter_*/"), default=path)
    latest = read_text(path / _TRACKER, 1).strip()
    folder = path / (f"iter_{int(latest):07d}" if latest.isdecimal() else "release")
    if not folder.is_dir():
        raise UsageError(f"checkpoint: {path / _TRACKER} names {folder.name}, which is not there.")
    return folder
