"""Reads the pickles of someone else's checkpoint without running code from them."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from runners.errors import UsageError

_DCP = "torch.distributed.checkpoint"
_METADATA_CLASSES = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    f"{_DCP}.planner": {"SavePlan", "TensorWriteData", "WriteItem", "WriteItemType"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)


def read_metadata(folder: Path, trust_pickles: bool) -> Any:
    """Read `.metadata`, allowing only known classes unless `trust_pickles` is set.

    Megatron's loader later reads the same file with unrestricted pickle, so this check must come first.
    """
    with (folder / ".metadata").open("rb") as file:
        try:
            return (pickle.Unpickler if trust_pickles else _MetadataUnpickler)(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise _refusal(folder / ".metadata", error) from None


def read_common_state(folder: Path, metadata: Any, trust_pickles: bool) -> dict[str, Any]:
    """Read the checkpoint's non-tensor state, such as the training arguments.

    Importing megatron.core runs `register_safe_globals`, which lets `weights_only` loading accept its
    classes.
    """

    def load(source: Path | io.BytesIO, path: Path) -> Any:
        try:
            return torch.load(source, "cpu", weights_only=not trust_pickles)
        except (pickle.UnpicklingError, EOFError) as error:
            raise _refusal(path, error) from None

    if (folder / "common.pt").exists():
        return load(folder / "common.pt", folder / "common.pt")
    for index, place in metadata.storage_data.items():
        # Newer megatron-core releases write no common.pt, and keep this state in the checkpoint's data files.
        if index.fqn.startswith("common_state/"):
            with (path := folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                state = load(io.BytesIO(file.read(place.length)), path)
            return (load(io.BytesIO(state.getvalue()), path) if isinstance(state, io.BytesIO) else state)[0]
    return {}


def _refusal(path: Path, error: Exception) -> UsageError:
    if not (named := re.search(r"GLOBAL (\S+)", str(error))):
        return UsageError(f"{path} is damaged, or needs trust_pickles=true.")
    return UsageError(
        f"{path} holds a pickle of {named[1]}, which could run code. If you trust it, add trust_pickles=true."
    )
