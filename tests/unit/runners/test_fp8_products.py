"""What a rank records of fp8 products, on torch's own kernel."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from runners.backends.hooks.engine_products import counting_engine_products
from runners.layout import Layout
from runners.observe.product_counts import Work, counting_work
from runners.observe.sink import Sink

CELL = SimpleNamespace(
    model=SimpleNamespace(traits=SimpleNamespace(vocab_size=257, hidden_size=64)),
    dtype=SimpleNamespace(fp8_products=True),
    layout=Layout(),
)


class Scaled(nn.Linear):
    """`undone` is the share of the input's scale that the product undoes, and `reach` that of its range."""

    undone = reach = 1.0

    def forward(self, inputs):
        steps = self.reach * inputs.abs().max() / 448, self.weight.abs().max() / 448
        left = (inputs / steps[0]).clamp(-448, 448).to(torch.float8_e4m3fn)
        right = (self.weight / steps[1]).to(torch.float8_e4m3fn)
        return torch._scaled_mm(left, right.T, steps[0] * self.undone, steps[1], out_dtype=torch.float32)


@torch.no_grad()
def work_of(layer, path):
    with counting_work(CELL, Sink(()), path), counting_engine_products(CELL):
        nn.Sequential(nn.Identity(), layer)(torch.randn(32, 64))
    return Work.read(path)


@pytest.mark.parametrize(
    ("fault", "too_large"), [({}, set()), ({"undone": 1.04}, {"scale"}), ({"reach": 0.3}, {"scale", "rms"})]
)
def test_a_layer_is_counted_once_and_held_to_its_own_input(tmp_path, fault, too_large):
    torch.manual_seed(0)
    layer = Scaled(64, 48, bias=False)
    vars(layer).update(fault)
    work = work_of(layer, tmp_path / "work.json")
    assert work.multiplications == {"float8": 32 * 64 * 48}
    errors = work.fp8_layers["1"]
    assert {
        rule for rule, limit in (("scale", 5), ("rms", 2)) if getattr(errors, rule).ratio > limit
    } == too_large


@pytest.mark.parametrize(("fp8", "dtype"), [(True, "float8"), (False, "float32")])
def test_transformer_engines_layers_are_taken_at_their_word(tmp_path, monkeypatch, fp8, dtype):
    class Layer(nn.Module):
        def forward(self, inputs):
            return inputs

    layer = Layer()
    layer.weight, layer.fp8 = nn.Parameter(torch.zeros(48, 64)), fp8
    classes = dict.fromkeys(("Linear", "LayerNormLinear", "LayerNormMLP"), Layer)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", SimpleNamespace(**classes))
    assert work_of(layer, tmp_path / "work.json").multiplications == {dtype: 32 * 64 * 48}
