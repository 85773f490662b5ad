from collections import OrderedDict
from importlib import import_module

import pytest
import torch

from runners.backends.rank.rates import RaisedRates
from runners.recipe import Recipe


class Container(torch.optim.Optimizer):
    """As torchtitan's."""

    def __init__(self, weight, inner):
        self.optimizers = [inner]
        super().__init__([weight], {})

    def step(self):
        self.optimizers[0].step()


@pytest.mark.parametrize("is_contained", [False, True])
def test_the_rate_and_the_decay_are_raised_for_one_step(monkeypatch, is_contained):
    for hooks in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(import_module("torch.optim.optimizer"), hooks, OrderedDict())
    RaisedRates(Recipe.model_construct(rate_factor=10.0, decay_factor=5.0, levels_rates=False))
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    optimizer = torch.optim.SGD([weight], lr=0.01, weight_decay=0.1)
    (Container(weight, optimizer) if is_contained else optimizer).step()
    assert weight.item() == pytest.approx(1 - 0.1 * 0.5)
    assert optimizer.param_groups[0]["lr"] == 0.01
