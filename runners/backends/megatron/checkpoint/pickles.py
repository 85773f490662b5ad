"""Reads the pickles of someone else's checkpoint without running code from them."""

import codecs
import io
import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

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
    f"{_DCP}.filesystem": {"_StorageInfo", "_StoragePrefix"},
    f"{_DCP}.planner": {"SavePlan", "TensorWriteData", "WriteItem", "WriteItemType"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "pathlib._local": {"PosixPath", "PurePosixPath"},
    # Older releases, such as those under NeMo 2, add these two empty dataclasses.
    "megatron.core.dist_checkpointing.strategies.torch": {"MCoreMetadata", "MCoreSavePlan"},
}
# All that the pickle of the common state can really call. Pickle's protocol 2 writes bytes with `encode`.
_CONTAINERS = {
    "collections.OrderedDict": OrderedDict,
    "_io.BytesIO": io.BytesIO,
    "_codecs.encode": codecs.encode,
}
# The rest of the standard library has no place in training arguments, and Megatron's own loader would run it.
_STANDARD_DATA = re.compile(
    r"(argparse|collections|copy_?reg|datetime|decimal|enum|fractions|functools|pathlib|signal|uuid)\..*"
    r"|types\.SimpleNamespace|(builtins|__builtin__)\."
    r"(bool|bytearray|bytes|complex|dict|float|frozenset|getattr|int|list|long|object|x?range|set|slice|str"
    r"|tuple|unicode)"
)
_DAMAGE = (pickle.UnpicklingError, EOFError, AttributeError, ImportError, LookupError, TypeError, ValueError)


class InertObject:
    """Takes the place of a pickled class or function, and only keeps what the pickle hands to it."""

    path = ""
    state: Any = None

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state = {**(self.state or {}), key: value}

    def __call__(self, *_: Any) -> "InertObject":
        return self

    def extend(self, items: Any) -> None: ...

    def __repr__(self) -> str:
        return f"<{self.path}>"


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so the classes that it meets need not be installed.

    `torch.load(weights_only=True)` needs each class, and each member of an enum, in the installed release.
    """

    def __init__(self, file: IO[bytes], trust_pickles: bool) -> None:
        super().__init__(file)
        self._trust_pickles = trust_pickles

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if path in _CONTAINERS:
            return _CONTAINERS[path]
        is_standard = module.partition(".")[0] in {*sys.stdlib_module_names, "__builtin__"}
        if is_standard and not _STANDARD_DATA.fullmatch(path) and not self._trust_pickles:
            raise pickle.UnpicklingError(f"GLOBAL {path}")
        return type("InertObject", (InertObject,), {"path": path})

    def persistent_load(self, pid: Any) -> None:
        """Leave out a tensor's storage, since no setting is a tensor."""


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
        except _DAMAGE as error:
            raise _refusal(folder / ".metadata", error) from None


def read_common_state(folder: Path, metadata: Any, trust_pickles: bool) -> dict[str, Any]:
    """Read the non-tensor state, such as training arguments, with an `InertObject` for each object."""

    def load(source: Path | io.BytesIO, path: Path) -> Any:
        try:
            with zipfile.ZipFile(source) as archive:  # the format of `torch.save`
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                return _InertUnpickler(io.BytesIO(archive.read(name)), trust_pickles).load()
        except (*_DAMAGE, zipfile.BadZipFile) as error:
            raise _refusal(path, error) from None

    if (folder / "common.pt").exists():
        return as_dict(load(folder / "common.pt", folder / "common.pt"))
    for index, place in metadata.storage_data.items():
        # Newer megatron-core releases write no common.pt, and keep this state in the checkpoint's data files.
        if index.fqn.startswith("common_state/"):
            path = folder / place.relative_path
            with path.open("rb") as file:
                file.seek(place.offset)
                state = load(io.BytesIO(file.read(place.length)), path)
            if isinstance(state, io.BytesIO):
                state = load(io.BytesIO(state.getvalue()), path)
            return as_dict(state[0])
    return {}


def as_dict(value: Any) -> dict[str, Any]:
    """The items of a mapping or the attributes of an object, and nothing for any other value."""
    fields = value.state if isinstance(value, InertObject) else value
    return fields if isinstance(fields, dict) else {}


def _refusal(path: Path, error: Exception) -> UsageError:
    if not (named := re.search(r"GLOBAL (\S+)", str(error))):
        return UsageError(f"{path} is damaged ({error}). Copy or save it again.")
    return UsageError(
        f"{path} holds a pickle of {named[1]}, which could run code. If you trust it, add trust_pickles=true."
    )
