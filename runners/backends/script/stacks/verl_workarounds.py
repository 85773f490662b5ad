"""Patches that avoid verl's known faults. Call them before it reads its config."""

from collections.abc import Callable
from typing import Any

from runners.backends.script.wrapping import around
from runners.base.imports import after_import


def use_flash_attention() -> None:
    """Drops the setting of another attention, so that verl takes its default."""

    @after_import("verl.workers.config.model")
    def patch(configs: Any) -> None:
        @around("__post_init__", configs.HFModelConfig)
        def keep_default(original: Callable[..., None], config: Any) -> None:
            config.override_config.pop("attn_implementation", None)
            original(config)
