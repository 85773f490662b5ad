"""The environment of a job, however it is started."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from runners.cell import Backend, Device
from runners.declared.kernels import kernel_packages
from runners.launch.gpu import tf32

_HIDDEN = "MATRIX_HIDDEN_PACKAGES"
_MORE_PACKAGES = "MATRIX_MORE_PACKAGES"
_USUAL_PACKAGES = (
    "torch",
    "transformers",
    "megatron-core",
    "deepspeed",
    "transformer-engine",
    "apex",
    "torchao",
)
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
# transformers runs its recurrent layers on these whenever it can import them, before 5.27 on a CPU too.
_GPU_KERNELS = ("causal_conv1d", "fla", "mamba_ssm")
# Whenever they can be imported, Megatron takes `LayerNormImpl` (in `transformer_block`) and `Adam`
# (in `optimizer`) from Transformer Engine or Apex, which need CUDA.
_HIDDEN_ON_A_CPU = ("transformer_engine", "apex", *_GPU_KERNELS)
_BY_DEVICE = {
    "cpu": {
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    },
    "cuda": {
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # CUDA then numbers the GPUs as nvidia-smi does
        "DS_ACCELERATOR": "cuda",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # else each rank starts a compiler process for every core
    },
}
_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
# The truth shares no code with what it judges, and transformers imports DeepSpeed and xlstm if it finds them.
HIDDEN_FROM_THE_TRUTH = " ".join(["deepspeed", "megatron", "xlstm", "torchao", *_HIDDEN_ON_A_CPU])


def job_environment(
    device: Device, backend: Backend | None, more: Mapping[str, str] | None = None, spans_nodes: bool = False
) -> dict[str, str]:
    """What a job gets on top of the driver's own environment. `more` overrides the backend's `env`."""
    given = {**(backend.env if backend else {_HIDDEN: HIDDEN_FROM_THE_TRUTH}), **(more or {})}
    # USE_HUB_KERNELS defaults to YES, which lets transformers replace layers with kernels from the Hub. The
    # cell would then test kernels that nobody asked for.
    hub = {"USE_HUB_KERNELS": "YES" if backend and _names_hub_kernel(backend.options) else "NO"}
    return {
        **_COMMON,
        **hub,
        _MORE_PACKAGES: " ".join(_unusual_packages(backend)) if backend else "",
        **({} if spans_nodes else _LOOPBACK),
        **_BY_DEVICE[device],
        **(_kernels_on_a_cpu(backend) if backend and device == "cpu" else {}),
        **(tf32.defaults_under(given) if device == "cuda" else {}),
        **given,
        "PATH": _search_path(backend),
    }


def _kernels_on_a_cpu(backend: Backend) -> dict[str, str]:
    """Triton's interpreter runs them. It is slow, so a package stays hidden unless the backend names it."""
    named = kernel_packages(backend.packages).values()
    hidden = [module for module in _HIDDEN_ON_A_CPU if module not in named]
    return {"TRITON_INTERPRET": "1", _HIDDEN: " ".join(hidden)}


def _search_path(backend: Backend | None) -> str:
    """PATH as if the job's virtual environment were active, since engines run its `ninja`."""
    programs = str(Path(backend.python if backend and backend.python else sys.executable).parent)
    if backend and "PATH" in backend.env:  # it is there to choose programs, so it stays first
        return os.pathsep.join([backend.env["PATH"], programs])
    return os.pathsep.join([programs, os.environ.get("PATH", os.defpath)])


def _unusual_packages(backend: Backend) -> list[str]:
    """The packages whose versions this backend needs, beyond those that are always looked up.

    They go into an environment variable, and only backends with equal environments share a warm parent.
    Leaving the usual packages out keeps that variable empty for most backends.
    """
    in_faults = (name for fault in backend.known_faults for name in (*fault.versions, *fault.without))
    laid_over = (canonicalize_name(Requirement(requirement).name) for requirement in backend.pip)
    needed = (Requirement(package).name for package in backend.packages)
    return sorted({*needed, *in_faults, *laid_over} - set(_USUAL_PACKAGES))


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


def hide_packages() -> None:
    """Makes the import of each hidden package fail in this process."""
    hidden = os.environ.get(_HIDDEN, "").split()
    # Before 5.27, transformers fetches some kernels whatever USE_HUB_KERNELS says, and fails to import beside
    # a new release of the `kernels` package.
    if os.environ.get("USE_HUB_KERNELS") == "NO":
        with suppress(metadata.PackageNotFoundError):
            if Version(metadata.version("transformers")) < Version("5.27"):
                hidden.append("kernels")
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
