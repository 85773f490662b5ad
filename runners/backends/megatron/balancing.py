"""Keeps padding out of Megatron's balancing loss."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import get_attr_wrapped_model
from torch import nn

from runners.backends.protocol import Setup
from runners.errors import UsageError
from runners.models.batch import Microbatch


@contextmanager
def without_padding(setup: Setup, model: nn.Module, microbatch: Microbatch) -> Iterator[dict[str, Any]]:
    """Yields the keyword arguments for one call of the model."""
    is_padding = microbatch.tokens < 0
    if not (setup.cell.objective.balances and model.training and is_padding.any()):
        yield {}
    elif is_padding.all():
        # The routers would divide by zero tokens. In evaluation mode they add no loss.
        model.eval()
        yield {}
        model.train()
    elif "padding_mask" not in inspect.signature(GPTModel.forward).parameters:
        raise UsageError("This megatron-core counts padding in its balancing loss. Use input=full, or 0.16.")
    else:
        # Under sequence parallelism, `GPTModel` cuts the mask only on the stage that has the embedding.
        if setup.layout.sp and not get_attr_wrapped_model(model, "pre_process"):
            is_padding = is_padding.chunk(setup.layout.tp, 1)[parallel_state.get_tensor_model_parallel_rank()]
        yield {"padding_mask": is_padding}
