"""The environment of a job, however it is started."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from runners.cell import Backend, Device

_HIDDEN = "MATRIX_HIDDEN_PACKAGES"
_MORE_PACKAGES = "MATRIX_MORE_PACKAGES"
_USUAL_PACKAGES = ("torch", "transformers", "megatron-core", "deepspeed", "transformer-engine", "apex")
_COMMON = {
    "OMP_NUM_THREADS": "1",  # a process with threads cannot fork safely
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # With this, `torch.cuda.is_available` asks NVML and leaves CUDA uninitialised, so a parent can fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Page faults are half of the time on a large model, and huge pages have fewer.
    "THP_MEM_ALLOC_ENABLE": "1",
    # glibc would put tensors of up to 32 MiB on its heap, where small ones between them pin gigabytes.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_BY_DEVICE = {
    # Transformer Engine and Apex need CUDA, so they are hidden. Whenever they can be imported, Megatron takes
    # `LayerNormImpl` (in `transformer_block`) and `Adam` (in `optimizer`) from them.
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", _HIDDEN: "transformer_engine apex"},
    "cuda": {
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # CUDA then numbers the GPUs as nvidia-smi does
        "DS_ACCELERATOR": "cuda",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # NVIDIA's images set it to 1
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # else each rank starts a compiler process for every core
    },
}
_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
# transformers imports DeepSpeed wherever it finds it, and no engine may touch the reference.
# On a GPU it also runs recurrent layers on the last three's kernels, which a cell is there to test.
_WITHOUT_ENGINES = {_HIDDEN: "deepspeed megatron transformer_engine apex fla causal_conv1d mamba_ssm"}
_TF32_VARIABLES = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE")


def job_environment(device: Device, backend: Backend | None, spans_nodes: bool = False) -> dict[str, str]:
    network = {} if spans_nodes else _LOOPBACK
    # USE_HUB_KERNELS defaults to YES, which lets transformers replace layers with kernels from the Hub. The
    # cell would then test kernels that nobody asked for.
    hub = {"USE_HUB_KERNELS": "YES" if backend and _names_hub_kernel(backend.options) else "NO"}
    return {
        **_COMMON,
        **hub,
        _MORE_PACKAGES: " ".join(_unusual_packages(backend)) if backend else "",
        **network,
        **_BY_DEVICE[device],
        **(backend.env if backend else _WITHOUT_ENGINES),
    }


def _unusual_packages(backend: Backend) -> list[str]:
    """The packages whose versions this backend needs, beyond those that are always looked up.

    They go into an environment variable, and only backends with equal environments share a warm parent.
    Leaving the usual packages out keeps that variable empty for most backends.
    """
    in_faults = (name for fault in backend.known_faults for name in (*fault.versions, *fault.without))
    laid_over = (canonicalize_name(Requirement(each).name) for each in backend.pip)
    return sorted({*backend.packages, *in_faults, *laid_over} - set(_USUAL_PACKAGES))


def installed_versions() -> dict[str, str]:
    """The versions of the packages that matter to this job's backend. A hidden one counts as absent."""
    versions = {"python": sys.version.split()[0]}
    for package in (*_USUAL_PACKAGES, *os.environ.get(_MORE_PACKAGES, "").split()):
        if sys.modules.get(package.replace("-", "_"), True) is not None:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
    return versions


def _names_hub_kernel(options: Mapping[str, Any]) -> bool:
    sections = (value for value in options.values() if isinstance(value, dict))
    return "/" in str(options.get("attn_implementation")) or any(map(_names_hub_kernel, sections))


def tf32_environment(device: Device, backend: Backend) -> dict[str, str]:
    """The TF32 variables in a backend's `env`, which must also be set where its floor is measured."""
    return {name: backend.env[name] for name in _TF32_VARIABLES if name in backend.env and device == "cuda"}


def hide_packages() -> None:
    hidden = os.environ.get(_HIDDEN, "").split()
    # Before 5.27, transformers fetches some kernels whatever USE_HUB_KERNELS says, and fails to import beside
    # a new release of the `kernels` package.
    if os.environ.get("USE_HUB_KERNELS") == "NO" and _has_transformers_before("5.27"):
        hidden.append("kernels")
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]


def _has_transformers_before(release: str) -> bool:
    try:
        return Version(metadata.version("transformers")) < Version(release)
    except metadata.PackageNotFoundError:
        return False
