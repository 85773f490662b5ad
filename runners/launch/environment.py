"""The environment of a job, however it is started."""

import os
import sys

from runners.cell import Backend, Device

_HIDDEN = "MATRIX_HIDDEN_PACKAGES"
_COMMON = {
    "OMP_NUM_THREADS": "1",  # a process with threads cannot fork safely
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_BY_DEVICE = {
    # Megatron takes its final norm and Adam from these packages whenever they import, and they need CUDA.
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", _HIDDEN: "transformer_engine apex"},
    "cuda": {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "DS_ACCELERATOR": "cuda"},
}
_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
# transformers imports DeepSpeed wherever it finds it, and no engine may touch the reference.
_WITHOUT_ENGINES = {_HIDDEN: "deepspeed megatron transformer_engine apex"}


def job_environment(device: Device, backend: Backend | None, spans_nodes: bool = False) -> dict[str, str]:
    network = {} if spans_nodes else _LOOPBACK
    return {**_COMMON, **network, **_BY_DEVICE[device], **(backend.env if backend else _WITHOUT_ENGINES)}


def hide_packages() -> None:
    sys.modules.update(dict.fromkeys(os.environ.get(_HIDDEN, "").split()))  # type: ignore[arg-type]
