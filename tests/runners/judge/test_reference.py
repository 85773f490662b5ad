import pytest
import torch

from runners.jobs import MiniatureJob
from runners.judge import kinks, streaming
from runners.judge.blurred_kinks import TrueKinks
from runners.judge.reference import Comparison, open_source
from runners.models import miniature
from runners.models.inputs import make_batch
from runners.observe.pieces import Kind
from runners.phases import FIRST_STEP, FORWARD


@pytest.mark.parametrize(("model", "dtype"), [("qwen2", "fp32"), ("gpt2", "fp16"), ("mixtral", "bf16")])
def test_a_reference_that_streams_its_weights_is_the_one_that_holds_them(
    plan_cell, model, dtype, tmp_path, monkeypatch
):
    cell = plan_cell(f"model={model}", f"dtype={dtype}", "checks=[layers,logits]")
    miniature.run(MiniatureJob(folder=tmp_path, model=cell.model, seed=0))
    arguments = cell, open_source(cell, tmp_path), "cpu", make_batch(cell.input, cell.model, 0)
    held = Comparison(*arguments).run()
    monkeypatch.setattr(streaming, "_STREAM_ABOVE", 0)
    comparison = Comparison(*arguments)
    streamed = comparison.run()
    assert all(parameter.is_meta for parameter in comparison.truth.model.parameters())
    assert torch.equal(streamed.tensor(FORWARD, Kind.LOGITS), held.tensor(FORWARD, Kind.LOGITS))
    assert streamed.floors == held.floors


def test_an_fp32_floor_takes_the_truths_side_at_kinks_in_experts(plan_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(kinks, "_NEAR", 1e-3)  # so that this seed is sure to have some
    cell = plan_cell("model=gpt_oss", "checks=[grads]")
    miniature.run(MiniatureJob(folder=tmp_path, model=cell.model, seed=0))
    reference = Comparison(
        cell, open_source(cell, tmp_path), "cpu", make_batch(cell.input, cell.model, 0)
    ).run()
    assert len(reference.kink_effects(FIRST_STEP)) == 12
    assert max(each.typical for each in reference.gradient_floors(FIRST_STEP).values()) < 1e-4


def gradient_through_clamp(values, mode):
    values = values.requires_grad_()
    with mode:
        values.clamp(max=2.0).sum().backward()
    return values.grad


def test_a_16_bit_floor_crosses_a_kink_in_part_where_rounding_could():
    values = torch.tensor([-1.3, 0.7, 1.9999, 2.0001, 2.6], dtype=torch.float64)
    gradient_through_clamp(values.clone(), true := TrueKinks())
    shares = gradient_through_clamp(values.half(), true.blur())
    assert shares.tolist() == pytest.approx([1, 1, 0.3, 0.7, 0], abs=0.02)


def test_a_clamp_that_never_binds_is_not_blurred():
    gradient_through_clamp(torch.tensor([0.7, 1.9999], dtype=torch.float64), true := TrueKinks())
    assert true.blur() is None
