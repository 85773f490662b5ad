"""An fp32 pipeline without ZeRO clips by the first stage's norm alone."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch
from deepspeed.pipe import PipelineModule


def last_weights_update(zero_stage):
    start_deepspeed()
    layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    # The gradients are 3 on the first stage and 4 on the last, so the norm is 5.
    layers[0].weight.data.fill_(4.0)
    layers[1].weight.data.fill_(3.0)
    module = PipelineModule(
        layers, num_stages=2, loss_fn=lambda output, _: output.sum(), partition_method="uniform"
    )
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=torch.optim.SGD(module.parameters(), lr=1), config=config
    )
    engine.train_batch(iter([(torch.ones(1, 1), torch.ones(1))]))
    return 3.0 - layers[1].weight.item()


without, with_zero = (run_ranks(last_weights_update, 2, stage) for stage in (0, 1))
print(f"the clipped update: right: 0.800  ZeRO-0: {without:.3f}  ZeRO-1: {with_zero:.3f}")
