"""Under tp, Muon's default mode makes another update than one rank does, from the same gradient.

It needs emerging-optimizers and Triton.
"""

from ranks import run_ranks  # isort: skip

import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from megatron_split import backward, build

from runners.backends.megatron.internals import muon_builder  # Megatron's own, with two keywords renamed

build_muon = muon_builder()


def update_of_last_rows(options):
    model = build(TransformerConfig, get_gpt_layer_local_spec())
    config = OptimizerConfig(optimizer="muon", lr=1.0, weight_decay=0.0, clip_grad=0.0, **options)
    optimizer = build_muon(config, [backward(model)])
    weight = model.decoder.layers[0].mlp.linear_fc1.weight
    gradient = torch.randn(128, 32, generator=torch.Generator().manual_seed(0))
    weight.main_grad.copy_(gradient.chunk(dist.get_world_size())[dist.get_rank()])
    before = weight.detach().clone()
    optimizer.step()
    return (weight.detach() - before)[-64:]


right = run_ranks(update_of_last_rows, 1, {})
default, duplicated = (
    (run_ranks(update_of_last_rows, 2, options) - right).norm() / right.norm()
    for options in ({}, {"muon_tp_mode": "duplicated"})
)
print(f"update at tp2, off one rank's by: default: {default:.3f}  duplicated: {duplicated:.3f}")
