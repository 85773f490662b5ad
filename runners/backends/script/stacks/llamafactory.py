"""LLaMA-Factory: it runs with no torchaudio, keeps flash attention, and takes no weights from another hub."""

import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

from transformers.utils import is_torchaudio_available

from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around
from runners.base.imports import after_import, before_import
from runners.confinement.places import caches

_IMPORTS_AUDIO = "llamafactory.data.mm_plugin"


def prepare(stack: Stack) -> None:
    # It imports matplotlib, which would make a folder among the user's settings.
    for folder in caches():
        if folder.name == "matplotlib":
            os.environ.setdefault("MPLCONFIGDIR", str(folder))
    if not importlib.util.find_spec("torchaudio"):
        _do_without_torchaudio()
    if stack.host.is_on_cpu:
        after_import("llamafactory.model.model_utils.attention")(_keep_flash_attention)

    @after_import("llamafactory.model.loader")
    def skip_other_hubs(loader: Any) -> None:
        @around("try_download_model_from_other_hub", loader)
        def keep_name(original: Callable[..., str], arguments: Any) -> str:
            name = arguments.model_name_or_path
            is_replaced = stack.checkpoints.folder_for(name, with_weights=False)
            return name if is_replaced else original(arguments)


def _keep_flash_attention(attention: Any) -> None:
    """It would fall back to sdpa, for which it packs its rows in another way."""

    @around("configure_attn_implementation", attention)
    def as_if_installed(original: Callable[..., None], *arguments: Any) -> None:
        with mock.patch("transformers.utils.is_flash_attn_2_available", return_value=True):
            original(*arguments)


def _do_without_torchaudio() -> None:
    """One module imports it, and calls it only for audio. PyPI's does not load beside torch for a CPU."""
    is_torchaudio_available()  # transformers keeps this answer, and so is not misled
    before_import(_IMPORTS_AUDIO, lambda: sys.modules.update(torchaudio=ModuleType("torchaudio")))

    @after_import(_IMPORTS_AUDIO)
    def hide_from_others(_plugin: Any) -> None:
        del sys.modules["torchaudio"]
