"""Calls a framework's module just before a script first imports that framework."""

import importlib
from dataclasses import dataclass
from functools import partial

from runners.backends.script.fitting.checkpoints import Checkpoints
from runners.backends.script.fitting.settings import Settings
from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import ours
from runners.base.imports import before_import

# By the framework's package, its module in this folder.
_MODULES = {
    "axolotl": "axolotl",
    "litgpt": "litgpt",
    "llamafactory": "llamafactory",
    "megatron.bridge": "bridge",
    "megatron.training": "megatron_lm",
    "swift": "swift",
    "torchtitan": "torchtitan",
    "verl": "verl",
}


@dataclass(frozen=True)
class Stack:
    """What a framework's module is given."""

    host: Host
    settings: Settings  # `in_object` fits the framework's own config object
    checkpoints: Checkpoints  # `folder_for` serves a loader that goes past transformers and the Hub


def prepare_stacks(stack: Stack) -> None:
    for package, module in _MODULES.items():
        before_import(package, partial(_prepare, module, stack))


@ours
def _prepare(module: str, stack: Stack) -> None:
    importlib.import_module(f"{__package__}.{module}").prepare(stack)
