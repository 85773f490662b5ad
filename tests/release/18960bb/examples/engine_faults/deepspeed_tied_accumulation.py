"""In fp16 with ZeRO stage 1 and fp32 accumulation, a pipeline does not sum a tied weight's gradient."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec


def update(accumulated_in):
    start_deepspeed()
    # The loss is w * w with w = 1, so each stage has the gradient 1, and their sum is 2.
    layers = [TiedLayerSpec("w", torch.nn.Linear, 1, 1, bias=False) for _ in range(2)]
    module = PipelineModule(
        layers, num_stages=2, loss_fn=lambda output, _: output.sum(), partition_method="uniform"
    )
    weight = module.tied_modules["w"].weight
    weight.data.fill_(1.0)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": True, "loss_scale": 1},
        "data_types": {"grad_accum_dtype": accumulated_in},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=torch.optim.SGD(module.parameters(), lr=1), config=config
    )
    engine.train_batch(iter([(torch.ones(1, 1).half(), torch.ones(1))]))
    return 1.0 - weight.item()


wide, narrow = (run_ranks(update, 2, dtype) for dtype in ("fp32", "fp16"))
print(f"the update: right: 2.000  accumulated in fp32: {wide:.3f}  in fp16: {narrow:.3f}")
