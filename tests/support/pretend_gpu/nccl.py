"""gloo under NCCL's name. It refuses what NCCL would: a tensor on the host, or two ranks on one GPU."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_asked = {}  # the backend of each group, by the group's name


def check_message(operator, args, tensors, labels):
    is_staged = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "BackendSelect")
    group = next((arg for arg in args if isinstance(arg, torch.ScriptObject)), None)
    if is_staged or group is None or "barrier" in operator.name():
        return
    backend = _asked[dist.ProcessGroup.unbox(group).group_name]
    if "cuda" in labels and "nccl" not in backend:
        raise RuntimeError(f"gloo got a cuda tensor in {operator}")
    if "cpu" in labels and "gloo" not in backend:
        raise RuntimeError(f"No backend type associated with device type cpu, in {operator}")
    if "nccl" in backend and not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, tensors)):
        raise ValueError(f"Tensors must be contiguous, in {operator}")


def _over_gloo(make_group):
    def make(size, rank, ranks, backend, store, group_name, *args, **kwargs):
        _asked[group_name] = str(backend)
        if not ranks:
            gpus = os.environ["CUDA_VISIBLE_DEVICES"]
            print(f"pretend GPU {torch.cuda.current_device()} of {gpus}, over {backend}")
        if "nccl" not in backend:
            return make_group(size, rank, ranks, backend, store, group_name, *args, **kwargs)
        if size > torch.cuda.device_count():
            raise RuntimeError("NCCL error: Duplicate GPU detected")
        kwargs |= {"backend_options": None, "device_id": None}
        both = dist.Backend("cpu:gloo,cuda:gloo")
        group, store = make_group(size, rank, ranks, both, store, group_name, *args, **kwargs)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend, store  # what `get_backend` answers, and a subgroup inherits
        return group, store

    return make


def _device_for_objects(group=None):
    return "cpu" if "gloo" in dist.get_backend(group) else "cuda"


@functools.cache
def install():
    c10d._new_process_group_helper = _over_gloo(c10d._new_process_group_helper)
    c10d._get_object_coll_device = _device_for_objects
    torch.cuda.nccl.version = lambda: (2, 28, 9)
