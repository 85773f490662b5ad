"""TF32 in GPU jobs. It is off unless it is asked for, and then the floor must use it too."""

import os
from collections.abc import Mapping

_TORCH = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
_NVIDIA = "NVIDIA_TF32_OVERRIDE"
_OVERRULED = "MATRIX_OVERRULES_TF32"


def is_asked_for(env: Mapping[str, str]) -> bool:
    return env.get(_TORCH) == "1" or env.get(_NVIDIA, "0") != "0"


def asking(for_tf32: bool) -> dict[str, str]:
    return {_TORCH: str(int(for_tf32))}


def defaults_under(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep TF32 out of a job, unless `env` asks for it."""
    if is_asked_for(env):
        return {}
    # NVIDIA's images turn on torch's setting. Transformer Engine, Apex and Triton use TF32 whatever it says,
    # and Megatron's router calls Transformer Engine under every layer spec.
    off = {**asking(False), _NVIDIA: "0", "TRITON_F32_DEFAULT": "ieee"}
    return off if _NVIDIA in env else {**off, _OVERRULED: "1"}


def variables_in(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in (_TORCH, _NVIDIA) if name in env}


def uses_tf32(device: str) -> bool:
    """Whether this process's fp32 products use TF32, or would if our defaults did not overrule it."""
    import torch

    if device != "cuda":
        return False
    if os.environ.get(_OVERRULED):
        matmul = torch.backends.cuda.matmul
        # torch 2.9 added `fp32_precision`. Once that has been set, reading `allow_tf32` raises.
        return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    # TF32 keeps 10 bits of the fraction, so it rounds these values to 1.
    values = torch.full((256, 256), 1 + 2**-12, dtype=torch.float32, device=device)
    return not torch.equal(values @ torch.eye(256, dtype=torch.float32, device=device), values)
