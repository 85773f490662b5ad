import pytest
import torch

from runners.jobs import MiniatureJob
from runners.judge import streaming
from runners.judge.reference import Comparison, open_source
from runners.models import miniature
from runners.models.inputs import make_batch
from runners.observe.pieces import Kind
from runners.phases import FORWARD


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
