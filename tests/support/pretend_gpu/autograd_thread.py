"""Runs the backward pass on another thread, as autograd does for a GPU unless it is told not to."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import cuda_labels
import torch


def _start():
    sys.setprofile(None)  # autograd's threads are native, so `threading.setprofile` does not reach them
    torch.autograd.set_multithreading_enabled(False)  # a backward pass within this one stays here
    cuda_labels.Propagate().__enter__()


@functools.cache
def install():
    run_backward, thread = torch.autograd._engine_run_backward, ThreadPoolExecutor(1, initializer=_start)

    def run(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return run_backward(*args, **kwargs)
        return thread.submit(run_backward, *args, **kwargs).result()

    torch.autograd._engine_run_backward = run
