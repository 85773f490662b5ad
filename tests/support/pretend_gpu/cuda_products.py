"""Rounds the factors of fp32 matrix products to TF32, where torch and cuBLAS would."""

import os

import torch

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}  # the factors are the last two arguments


def as_multiplied(operator, args):
    if operator.overloadpacket not in _PRODUCTS or args[-1].dtype != torch.float32 or not _allows_tf32():
        return args
    return (*args[:-2], *map(_with_ten_bits, args[-2:]))


def _allows_tf32():
    is_overridden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not is_overridden


def _with_ten_bits(tensor):
    return ((tensor.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
