import itertools
import statistics

import pytest
import torch
from transformers import DogeConfig
from transformers.masking_utils import eager_mask

from runners.declared.phases import FIRST_STEP
from runners.jobs import footprint
from runners.jobs.footprint import Footprint
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import MiniatureJob
from runners.judge.floors import kinks
from runners.judge.floors.kinks import TrueKinks
from runners.judge.reference.comparison import Comparison
from runners.judge.reference.models import long_inputs
from runners.models.batch import Microbatch
from runners.models.checkpoint.source import open_source
from runners.models.inputs.job import make_batch
from runners.models.miniature import weights as miniature
from runners.observe.pieces import Kind


def both_references(plan_cell, folder, monkeypatch, limits, *arguments):
    cell = plan_cell(*arguments, "checks=[layers,logits,grads]")
    miniature.run(MiniatureJob(folder=folder, model=cell.model, seed=0))
    arguments = (
        ReferenceSpec.of(cell),
        open_source(ReferenceSpec.of(cell), folder),
        "cpu",
        make_batch(cell.input, cell.model, 0),
    )
    held = Comparison(*arguments).run()
    monkeypatch.setattr(footprint, "FOOTPRINT", limits)
    comparison = Comparison(*arguments)
    streamed = comparison.run()
    assert all(parameter.is_meta for parameter in comparison.truth.model.parameters())
    for phase, kind in itertools.product(held.truth, (Kind.LAYER, Kind.LOGITS, Kind.LOSS, Kind.GRAD)):
        assert streamed.truth[phase].names(kind) == held.truth[phase].names(kind)
        for name in held.truth[phase].names(kind):
            ours, theirs = (each.tensor(phase, kind, name) for each in (streamed, held))
            assert (ours - theirs).norm() <= 1e-12 * theirs.norm() + 1e-16, (phase, kind, name)
    assert held.truth[FIRST_STEP].names(Kind.GRAD) == list(cell.model.traits.parameters.trained)
    return [[each.rms for each in reference.floors.values()] for reference in (held, streamed)]


@pytest.mark.parametrize(
    "cell",
    [
        "model=qwen2 dtype=fp32",
        "model=gpt2 dtype=fp16 backend=hf",  # tied
        "model=mixtral dtype=bf16",
        # Its blocks use weights without calling their modules.
        pytest.param("model=qwen3_next dtype=bf16 backend=hf", marks=pytest.mark.slow),
        "model=gpt2 dtype=bf16 backend=lora --config-dir tests/support/conf",
    ],
)
def test_a_reference_that_streams_is_the_one_that_is_held(plan_cell, cell, tmp_path, monkeypatch):
    spills = Footprint(
        held_model_bytes=0,
        kept_bytes=0,
        least_spilled_bytes=1 << 15,
        elements_at_once=1 << 12,
        streamed_tokens=0,
    )
    # A larger pass has activations that spill, and torch rounds otherwise on their contiguous copies.
    monkeypatch.setattr(footprint, "_HELD_TOKENS", 0)
    held, streamed = both_references(plan_cell, tmp_path, monkeypatch, spills, *cell.split())
    assert streamed == pytest.approx(held, rel=1e-3)


@pytest.mark.parametrize("cell", ["model=qwen2 dtype=fp32", "model=mixtral dtype=bf16"])
def test_more_rows_in_a_pass_give_the_same_floor(plan_cell, cell, tmp_path, monkeypatch):
    four_rows = Footprint(held_model_bytes=0, streamed_tokens=0)
    many, few = both_references(plan_cell, tmp_path, monkeypatch, four_rows, *cell.split())
    assert many != few
    assert all(one == pytest.approx(other, rel=0.35) for one, other in zip(many, few, strict=True))


@pytest.mark.parametrize("model", ["llama", "gemma3_text", "gpt_oss"])  # tied; with a window; with sinks
def test_attention_and_logits_in_parts_are_the_same(plan_cell, model, tmp_path, monkeypatch):
    calls, head_parts, at = [], [], Microbatch.at
    monkeypatch.setattr(Microbatch, "at", lambda self, part: head_parts.append(part) or at(self, part))
    monkeypatch.setattr(long_inputs, "eager_mask", lambda **kept: calls.append(kept) or eager_mask(**kept))
    cell = f"model={model}", "dtype=bf16", "backend=hf", "batch_size=4", "length=40"
    held, streamed = both_references(plan_cell, tmp_path, monkeypatch, footprint.TINY, *cell)
    assert 1 < max(call["q_length"] for call in calls) < 20
    assert len(head_parts) > 2
    assert (
        0.8 < statistics.median(one / other for one, other in zip(streamed, held, strict=True) if other) < 1.2
    )


def test_a_model_that_edits_its_mask_runs_its_attention_whole(plan_cell, tmp_path, monkeypatch, capsys):
    DogeConfig(num_hidden_layers=2).save_pretrained(folder := tmp_path / "doge")
    cell = f"model={folder}", "miniature=true", "backend=hf", "batch_size=2", "length=24"
    both_references(plan_cell, tmp_path, monkeypatch, footprint.TINY, *cell)
    assert "does not run in parts" in capsys.readouterr().out


def test_an_fp32_floor_takes_the_truths_side_at_kinks_in_experts(plan_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(kinks, "_NEAR", 1e-3)  # so that this seed is sure to have some
    cell = plan_cell("model=gpt_oss", "checks=[grads]")
    miniature.run(MiniatureJob(folder=tmp_path, model=cell.model, seed=0))
    reference = Comparison(
        ReferenceSpec.of(cell),
        open_source(ReferenceSpec.of(cell), tmp_path),
        "cpu",
        make_batch(cell.input, cell.model, 0),
    ).run()
    assert len(reference.kink_effects(FIRST_STEP)) == 12
    assert max(each.rms for each in reference.gradient_floors(FIRST_STEP).values()) < 1e-4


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
