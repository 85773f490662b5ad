"""Over gloo, DeepSpeed copies a reduce-scatter's input back over its result. Needs one GPU.

ZeRO stage 3 reduces its gradients with this function, so each rank keeps only its own.
"""

import os

gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
from ranks import run_ranks  # noqa: E402

os.environ.update(CUDA_VISIBLE_DEVICES=gpus, DS_ACCELERATOR="cuda")


def mean_of_one_and_three(device):
    import deepspeed
    import torch
    from deepspeed.runtime.comm.coalesced_collectives import reduce_scatter_coalesced

    deepspeed.init_distributed("gloo")
    gradient = torch.full((4,), 1.0 + 2 * torch.distributed.get_rank(), device=device)
    return reduce_scatter_coalesced([gradient])[0][0].item()


on_gpu, on_cpu = (run_ranks(mean_of_one_and_three, 2, device) for device in ("cuda:0", "cpu"))
print(f"the mean of 1 and 3: right: 2.000  CUDA tensors: {on_gpu:.3f}  CPU tensors: {on_cpu:.3f}")
