"""Workarounds for litgpt's known faults. Name one in `patches.before_build`."""

from collections.abc import Callable
from typing import Any

from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

from runners.backends.script.wrapping import around


def preserve_random_state() -> None:
    """Recomputation then draws the dropout masks of the first pass."""

    @around("checkpoint_wrapper", checkpoint_wrapper)
    def preserve(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return original(*arguments, **options | {"preserve_rng_state": True})
