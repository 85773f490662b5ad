"""Lets Megatron Bridge be imported without Transformer Engine, whose classes it names at import."""

import builtins
from typing import Any
from unittest.mock import Mock

from torch import nn

from runners.base.imports import after_import

# The other modules look whether it is there, and must find that it is not.
_INSISTENT = ("lora_layers", "gpt_full_te_layer_autocast_spec", "modeling_muse_glimmer")


class _Names(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _absent(name)


def _absent(name: str, kind: type = _Names) -> type:
    """A class to derive from and to compare with. It computes nothing."""

    def refuse(*_arguments: Any, **_options: Any) -> None:
        raise ImportError(f"{name} needs Transformer Engine, which needs a GPU")

    return kind(name, (nn.Module,), {"__init__": refuse})


def name_missing_classes() -> None:
    plain_import = builtins.__import__

    def import_names(name: str, globals: Any = None, *rest: Any, **more: Any) -> Any:
        if name.startswith("transformer_engine"):
            importer = (globals or {}).get("__name__", "")
            if importer.startswith("megatron.bridge.") and importer.endswith(_INSISTENT):
                return _absent(name)
        return plain_import(name, globals, *rest, **more)

    builtins.__import__ = import_names

    @after_import("megatron.core.extensions.transformer_engine")
    def replace_mocks(extension: Any) -> None:
        for name, value in list(vars(extension).items()):
            if name.startswith("TE") and (value is None or isinstance(value, Mock)):
                setattr(extension, name, _absent(name, type))
