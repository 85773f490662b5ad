"""Patches that each undo one known fault of a Megatron trainer, and nothing else."""

from collections.abc import Callable
from typing import Any

from runners.backends.script.wrapping import around
from runners.base.imports import after_import


def pass_on_rope_scaling_factor() -> None:
    """`gpt_config_from_args` leaves it at its default of 8, whatever the flag says."""

    @after_import("megatron.training.argument_utils")
    def hook(module: Any) -> None:
        @around("gpt_config_from_args", module)
        def with_factor(original: Callable[..., Any], args: Any, *rest: Any, **more: Any) -> Any:
            config = original(args, *rest, **more)
            config.rope_scaling_factor = args.rope_scaling_factor
            return config
