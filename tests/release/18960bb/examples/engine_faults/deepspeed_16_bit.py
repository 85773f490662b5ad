"""The 16-bit optimizer without ZeRO: a loss scale that is never applied, and a step too many."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch


def engine_for(optimizer_class, zero_stage, precision):
    start_deepspeed()
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data.zero_()
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
        **precision,
    }
    return deepspeed.initialize(
        model=model, optimizer=optimizer_class(model.parameters(), lr=1), config=config
    )[0]


def first_update(optimizer_class, zero_stage, precision):
    """The gradient is 1 and the rate is 1, so both SGD and Adam should move the weight by 1."""
    engine = engine_for(optimizer_class, zero_stage, precision)
    engine.backward(engine(torch.ones(1, 2, dtype=engine.module.weight.dtype)).float().sum())
    engine.step()
    return -engine.module.weight[0, 0].item()


for title, optimizer, precision in [
    ("fp16, SGD, loss scale 128", torch.optim.SGD, {"fp16": {"enabled": True, "loss_scale": 128}}),
    ("bf16, Adam", torch.optim.Adam, {"bf16": {"enabled": True}}),
]:
    without, with_zero = (run_ranks(first_update, 1, optimizer, stage, precision) for stage in (0, 1))
    print(f"{title}: right: 1.000  ZeRO-0: {without:.3f}  ZeRO-1: {with_zero:.3f}")
