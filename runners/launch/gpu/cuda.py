"""What a process can find out about its own use of CUDA. Importing this loads no torch."""

import ctypes
import os
import sys
from contextlib import suppress

from runners.errors import UsageError
from runners.jobs.specs import CudaJob

_CUDA_SUCCESS = 0


def is_initialised() -> bool:
    """Whether any library has initialised the CUDA driver, after which a forked child cannot use it."""
    if (torch_cuda := sys.modules.get("torch.cuda")) and torch_cuda.is_initialized():
        return True
    with suppress(OSError):  # with RTLD_NOLOAD, CDLL raises if nothing has loaded libcuda
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS
    return False


def run(_job: CudaJob) -> None:
    require_cuda()


def require_cuda() -> None:
    """Raises a `UsageError` if torch cannot use the GPU, which nvidia-smi lists either way."""
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        first_sentence = str(error).partition("\n")[0].partition(". ")[0]
        cause = first_sentence if torch.version.cuda else "it is a CPU build"
        raise UsageError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it: {cause}. "
            "Install a torch that can, or add device=cpu."
        ) from error


def use_deterministic_kernels() -> None:
    """Makes an operator raise if it has none. With `warn_only`, attention would keep its usual kernel."""
    import torch

    torch.use_deterministic_algorithms(True)
    # The default fills `torch.empty` with NaN, which engines leave in the padding of their buffers.
    torch.utils.deterministic.fill_uninitialized_memory = False
