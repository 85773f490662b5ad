"""With a tied head under pp, the distributed optimizer saves its fp32 weights from shifted offsets."""

from ranks import run_ranks  # isort: skip

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_small import build_chunks


def saved_against_live(tied):
    (chunk,) = build_chunks(pp=2, tied=tied, pipeline_dtype=torch.float32)
    sharded = {"use_distributed_optimizer": True}
    model = DistributedDataParallel(chunk.config, DistributedDataParallelConfig(**sharded), chunk)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0, **sharded), [model])
    optimizer.step()
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
    state = optimizer.sharded_state_dict(chunk.sharded_state_dict(), metadata=metadata)["param_state"]
    live = model.buffers[0].param_index_map
    return max((state[i]["param"].data - weight).abs().max().item() for i, weight in enumerate(live))


tied, untied = (run_ranks(saved_against_live, 2, flag) for flag in (True, False))
print(f"saved weights against live ones: right: 0.000  tied: {tied:.3f}  untied: {untied:.3f}")
