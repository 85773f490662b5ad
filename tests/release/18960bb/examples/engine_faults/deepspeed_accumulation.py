"""Four ways in which releases up to 0.19.2 get accumulated gradients wrong."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import deepspeed
import torch
from deepspeed.pipe import PipelineModule


class WithLogits(torch.nn.Linear):
    """Returns its loss beside the values that the loss came from, as a Hugging Face model does."""

    def forward(self, values):
        logits = super().forward(values)
        return logits.sum(), logits


def make_engine(model, **config):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, **config}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0, **config})[
        0
    ]


def update_of_two_outputs():
    start_deepspeed()
    engine = make_engine(layer := WithLogits(1, 1, bias=False))
    before = layer.weight.item()
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 1))[0])
        engine.step()
    return before - layer.weight.item()


def update_of_pipeline():
    start_deepspeed()
    layer = torch.nn.Linear(1, 1, bias=False)
    engine = make_engine(PipelineModule([layer], num_stages=1, loss_fn=lambda output, _: output.sum()))
    before = layer.weight.item()
    engine.train_batch(iter([(torch.ones(1, 1), torch.ones(1))] * 2))
    return before - layer.weight.item()


def update_under_zero2():
    start_deepspeed()
    layer = torch.nn.Linear(2, 1, bias=False)
    engine = make_engine(layer, zero_optimization={"stage": 2}, zero_allow_untested_optimizer=True)
    before = layer.weight[0, 0].item()
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 2)).sum())
        engine.step()
    return before - layer.weight[0, 0].item()


def gradient_left_in_bf16():
    start_deepspeed()
    engine = make_engine(layer := torch.nn.Linear(1, 1, bias=False), bf16={"enabled": True})
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 1).bfloat16()).sum())
        engine.step()
    return 0.0 if layer.weight.grad is None else layer.weight.grad.item()


print(f"update with a loss and logits: right: 1.000  found: {run_ranks(update_of_two_outputs, 1):.3f}")
print(f"update under ZeRO-2: right: 1.000  found: {run_ranks(update_under_zero2, 1):.3f}")
print(f"update of a pipeline: right: 1.000  found: {run_ranks(update_of_pipeline, 1):.3f}")
print(f"gradient after a bf16 step: right: 0.000  found: {run_ranks(gradient_left_in_bf16, 1):.3f}")
