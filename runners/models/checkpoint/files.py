"""The files of a checkpoint folder. Imports no torch."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runners.errors import UsageError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "merges.txt", "*.tiktoken", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template*", "generation_config.json", "*processor_config.json"),
)
# In a multimodal checkpoint, the names of the text tower's tensors start with this.
TEXT_TOWER = re.compile(r"^(model\.)?language_model\.(model\.)?")
OF_A_VISION_TOWER = re.compile(r"(?:^|\.)(?:visual|vision_tower)\.")
_POINTER = b"version https://git-lfs.github.com/spec/"
_BLOCK = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.(\d+)\.")
# The kernels that a model last ran with, which some trainers save.
_KERNEL_FIELD = re.compile(
    r"_?(attn|experts)_implementation(_\w+)?|_?use_flash_attention_2|_flash_attn_2_enabled"
)


def weight_files(folder: Path, depth: int | None = None) -> list[Path]:
    """The safetensors files of the weights. As in `from_pretrained`, a single file wins over an index."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        cause = _why_no_weights(folder)
        raise UsageError(f"{folder} {cause}, or add miniature=true to test its config alone.")
    names = shard_names(folder, depth)
    if missing := [name for name in names if not (folder / name).is_file()]:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(
            f"{folder} lacks the shard {missing[0]}{more}, which its index lists. Download or save it again."
        )
    return [folder / name for name in names]


def _why_no_weights(folder: Path) -> str:
    if shard := min(folder.glob("model-*-of-*.safetensors"), default=None):
        return f"has the shard {shard.name}, but no {INDEX}. Download or save it again"
    if pickled := min(folder.glob("pytorch_model*.bin"), default=None):
        return f"has only {pickled.name}, a pickle, which is not read. Save it again as safetensors"
    if inner := sorted(path.name for path in folder.glob("checkpoint-*/")):
        return f"has no weights of its own. Choose one of its folders ({', '.join(inner)})"
    return f"has no {SINGLE_FILE} or {INDEX}. Save the model with save_pretrained"


def shard_names(folder: Path, depth: int | None = None) -> list[str]:
    """The shards that the index lists for the first `depth` blocks, and for all outside the blocks."""
    refuse_pointer(folder / INDEX)
    try:
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return sorted({shard for key, shard in shards.items() if is_within(key, depth)})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / INDEX} is damaged. Download or save the model again.") from None


def is_within(key: str, depth: int | None) -> bool:
    """Whether a stored tensor is kept when the model is cut to its first `depth` blocks."""
    block = _BLOCK.search(key)
    return not depth or not block or int(block[1]) < depth or bool(OF_A_VISION_TOWER.search(key))


def refuse_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise UsageError(f"{path} is a git-lfs pointer, not the file itself. Run `git lfs pull` there.")


def without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: without_kernels(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not _KERNEL_FIELD.fullmatch(str(name))
    }


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def fingerprint(folder: Path) -> list[tuple[str, int, int, int]]:
    """Each file's size and times, which stand in for a hash: reading a large checkpoint takes minutes."""
    found = []
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(part.startswith((".git", ".cache", "__pycache__")) for part in parts):
            stat = path.stat()
            found.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return found
