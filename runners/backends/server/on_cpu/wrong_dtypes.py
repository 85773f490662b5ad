"""Says in a server's log when Triton's interpreter computes in bf16, which it does wrongly.

A server's sampling kernels load bf16, fill masked places with a constant, and widen it. All that is exact.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from runners.base.imports import after_import

INTERPRETED_BF16 = "matrix: Triton's interpreter computed in bf16"
# vLLM compares bf16 logits to find a token's rank, which matrix does not read.
_UNREAD_KERNELS = ("_ranks_kernel",)


def _has_bf16(operand: Any, *_others: Any) -> bool:
    return operand.dtype.scalar.is_bf16()


def _rounds_to_bf16(values: Any, dtype: Any, *_mode: Any) -> bool:
    """The interpreter drops the lower half of an fp32's bits, where a GPU would round."""
    if not dtype.scalar.is_bf16():
        return False
    if values.dtype.scalar.is_fp32():
        return bool((values.data.view("uint32") & 0xFFFF).any())
    return bool(values.data.any())  # it takes an integer for a pattern of bits


# The builder's methods, each with the test of its arguments that says when its result is wrong.
_IS_WRONG: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("binary_op", "unary_op", "create_dot", "create_fma", "create_clampf"), _has_bf16),
    **dict.fromkeys(("cast_impl", "create_fp_to_fp"), _rounds_to_bf16),
}


def announce_bf16() -> None:
    @after_import("triton.runtime.interpreter")
    def watch_builder(interpreter: Any) -> None:
        builder = interpreter.InterpreterBuilder
        for name, is_wrong in _IS_WRONG.items():
            setattr(builder, name, _announcing(getattr(builder, name), is_wrong))


def _announcing(method: Callable[..., Any], is_wrong: Callable[..., bool]) -> Callable[..., Any]:
    def watched(builder: Any, *arguments: Any) -> Any:
        if is_wrong(*arguments) and not _is_in_unread_kernel():
            _announce()
        return method(builder, *arguments)

    return watched


def _is_in_unread_kernel() -> bool:
    return any(frame.f_code.co_name in _UNREAD_KERNELS for frame, _ in traceback.walk_stack(sys._getframe()))


@functools.cache
def _announce() -> None:
    print(INTERPRETED_BF16, flush=True)
