"""With `round_robin_gradients`, ZeRO's accessors return parts of other parameters."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param


def masters(round_robin):
    start_deepspeed()
    model = torch.nn.ParameterList(torch.full((4,), float(number)) for number in range(4))
    zero = {"stage": 2, "reduce_bucket_size": 100, "round_robin_gradients": round_robin}
    config = {"train_batch_size": 2, "zero_optimization": zero}
    deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    return [int(safe_get_full_fp32_param(parameter)[0]) for parameter in model]


reordered, plain = (run_ranks(masters, 2, flag) for flag in (True, False))
print(f"the masters: right: [0, 1, 2, 3]  round robin: {reordered}  default: {plain}")
