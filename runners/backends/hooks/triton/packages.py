"""What keeps flash-linear-attention and mamba-ssm from a CPU's tensors. No maths is replaced."""

import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from runners.base.imports import after_import

# mamba-ssm gives each multiprocessor some rows of a weight's gradient, and adds up the parts.
_PROPERTIES = SimpleNamespace(multi_processor_count=2)


def admit_cpus() -> None:
    @after_import("transformers.integrations.hub_kernels")
    def give_fla_cpu_tensors(hub_kernels: Any) -> None:
        """From 5.27 on, transformers would fall back on plain torch. It reads this as it imports a model."""
        devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
        if "fla" in devices:
            devices["fla"] = (*devices["fla"], "cpu")

    @after_import("mamba_ssm.ops.triton.layernorm_gated")
    def answer_mamba_as_a_gpu(_norms: Any) -> None:
        import torch

        from runners.backends.hooks.cuda_on_cpu import NoStream

        if not torch.cuda.is_available() and torch.cuda.device is not NoStream:
            torch.cuda.device = NoStream
            torch.cuda.get_device_properties = lambda *_arguments: _PROPERTIES


def allow_mamba_without_extension() -> None:
    """mamba-ssm imports its CUDA extension first of all, though only Mamba-1 calls it."""
    extension = "selective_scan_cuda"
    if extension not in sys.modules and not importlib.util.find_spec(extension):
        sys.modules[extension] = ModuleType(extension)
