"""Speeds up 16-bit matrix products on a CPU that has no instructions for them.

torch's fallback takes up to 80 times as long as fp32, which with a real vocabulary is most of a run. Any
kernel sums in fp32 and rounds once, so the product of the widened factors differs only in its order.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

_LEAST_PRODUCTS = 1 << 20


@functools.cache  # the kernel lasts only as long as its library is held
def multiply_in_fp32() -> Any:
    if not hasattr(torch.library, "get_kernel"):  # before torch 2.9
        return None
    is_native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    original = torch.library.get_kernel("aten::mm", "CPU")

    def mm(keys: torch.DispatchKeySet, left: Tensor, right: Tensor) -> Tensor:
        is_slow = left.dtype == right.dtype and not is_native.get(left.dtype, True)
        if is_slow and left.numel() * right.shape[-1] >= _LEAST_PRODUCTS:
            return original.call_boxed(keys, left.float(), right.float()).to(left.dtype)
        return original.call_boxed(keys, left, right)

    library = torch.library.Library("aten", "IMPL")
    if not all(is_native.values()):
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            library.impl("mm", mm, "CPU", with_keyset=True)
    return library
