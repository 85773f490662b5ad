"""The files of a checkpoint folder. Imports no torch."""

import json
from pathlib import Path

from runners.errors import UsageError

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of the weights. As in `from_pretrained`, a single file wins over an index."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise UsageError(
            f"{folder} has no {SINGLE_FILE} or {INDEX}. Save the model with save_pretrained, "
            "or add miniature=true to test its config alone."
        )
    try:
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / INDEX} is damaged. Download or save the model again.") from None
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise UsageError(f"{folder} lacks {missing[0]}, which its index lists. Download or save it again.")
    return [folder / name for name in names]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def fingerprint(folder: Path) -> list[tuple[str, int, int, int]]:
    """Each file's size and times, which stand in for a hash: reading a large checkpoint takes minutes."""
    stats = [(path, path.stat()) for path in sorted(folder.rglob("*")) if _counts(path, folder)]
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def _counts(path: Path, folder: Path) -> bool:
    return path.is_file() and not any(
        part.startswith((".git", ".cache", "__pycache__")) for part in path.relative_to(folder).parts
    )
