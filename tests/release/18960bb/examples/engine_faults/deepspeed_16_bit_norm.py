"""The 16-bit optimizer without ZeRO clips by a norm that omits tp shards, and counts a tied weight twice."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology


def clipped_update(layers, num_stages, value, zero_stage):
    """The weight starts at 1, the rate is 1 and the gradients are clipped to a norm of 1."""
    start_deepspeed()
    topology = PipeModelDataParallelTopology(num_pp=num_stages, num_mp=2 // num_stages, num_dp=1)
    module = PipelineModule(
        layers, topology=topology, loss_fn=lambda output, _: output.sum(), partition_method="uniform"
    )
    (weight,) = module.parameters()
    weight.data.fill_(1.0)
    weight.model_parallel = num_stages == 1
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 1.0,
        "fp16": {"enabled": True, "loss_scale": 1},
        "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=module, optimizer=torch.optim.SGD([weight], lr=1), config=config)
    engine.train_batch(iter([(torch.full((1, 1), value, dtype=torch.float16), torch.ones(1))]))
    return 1.0 - weight.item()


def split(zero_stage):
    """The two shards' gradients are 3 and 4, so the norm is 5."""
    return clipped_update(
        [torch.nn.Linear(1, 1, bias=False)], 1, 3 + torch.distributed.get_rank(), zero_stage
    )


def tied(zero_stage):
    layers = [TiedLayerSpec("tied", torch.nn.Linear, 1, 1, bias=False) for _ in range(2)]
    return clipped_update(layers, 2, 1, zero_stage)


for case, right in (split, 0.8), (tied, 1.0):
    without, with_zero = (run_ranks(case, 2, stage) for stage in (0, 1))
    print(f"{case.__name__}: right: {right:.3f}  ZeRO-0: {without:.3f}  ZeRO-1: {with_zero:.3f}")
