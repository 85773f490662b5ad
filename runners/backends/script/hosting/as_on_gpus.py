"""Lets a script that calls CUDA by name run on CPU ranks. It redirects devices, and replaces no maths."""

import functools

import torch

from runners.backends.hooks.cuda_on_cpu import redirect_torch_cuda


@functools.cache
def treat_cpus_as_gpus(num_ranks: int) -> None:
    redirect_torch_cuda()
    torch.cuda.set_device = lambda device: None
    torch.cuda.device_count = lambda: num_ranks
