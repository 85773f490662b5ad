"""On a group of one rank, FSDP2 applies a gradient divide factor twice in fp16."""

from ranks import run_ranks  # isort: skip

import torch
from torch.distributed.fsdp import fully_shard


def gradient(dtype):
    model = fully_shard(torch.nn.Linear(1, 1, bias=False, dtype=dtype))
    model.set_gradient_divide_factor(2.0)
    model(torch.ones(1, 1, dtype=dtype)).sum().backward()
    return model.weight.grad.to_local().item()


half, brain = (run_ranks(gradient, 1, dtype) for dtype in (torch.float16, torch.bfloat16))
print(f"a gradient of 1, divided by 2: right: 0.500  fp16: {half:.3f}  bf16: {brain:.3f}")
