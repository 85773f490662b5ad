"""After a load, the distributed optimizer gives all parameters of torch's Adam one step counter."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_small import build_chunks


def count_after_two_steps(load_between):
    (model,) = build_chunks()
    sharded = {"use_distributed_optimizer": True}
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(**sharded), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, **sharded), [model])
    for step in range(2):
        if step and load_between:
            optimizer.load_state_dict(optimizer.state_dict())
        model.zero_grad_buffer()
        model(torch.arange(8)[None], torch.arange(8)[None], None).mean().backward()
        model.finish_grad_sync()
        optimizer.step()
    return max(state["step"].item() for state in optimizer.optimizer.state.values())


plain, loaded = (run_ranks(count_after_two_steps, 1, flag) for flag in (False, True))
print(f"Adam's step count: right: 2.000  no load: {plain:.3f}  after a load: {loaded:.3f}")
