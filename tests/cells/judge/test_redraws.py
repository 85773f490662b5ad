import shutil

import pytest
import torch

from runners.declared.phases import FIRST_STEP, step_phase
from runners.jobs.outputs import Verdicts
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import JudgeJob, MiniatureJob
from runners.judge import verdicts
from runners.judge.evidence import Evidence
from runners.judge.floors.redraws import NUM_REDRAWS
from runners.judge.reference import comparison
from runners.judge.reference.comparison import Comparison
from runners.judge.reference.tensors import Floors
from runners.judge.training.steps import Step
from runners.judge.training.strength import stale_gradient
from runners.models.checkpoint.source import open_source
from runners.models.inputs.job import make_batch
from runners.models.miniature import weights as miniature

PATCH = """
def larger(model):
    model.model.norm.weight.register_hook(lambda gradient: gradient * 1.06)
"""


@pytest.mark.slow
def test_redraws_leave_a_steady_floor_as_it_is(plan_cell, tmp_path):
    cell = plan_cell("model=llama", "dtype=bf16", "backend=hf", "checks=[grads]")
    miniature.run(MiniatureJob(folder=tmp_path, model=cell.model, seed=0))
    arguments = (
        ReferenceSpec.of(cell),
        open_source(ReferenceSpec.of(cell), tmp_path),
        "cpu",
        make_batch(cell.input, cell.model, 0),
    )
    once, redrawn = (
        Comparison(*arguments, num_redraws=number).run().gradient_floors(FIRST_STEP)
        for number in (0, NUM_REDRAWS)
    )
    assert all(redrawn[name].rms == once[name].rms for name in once)
    assert all(redrawn[name].scale_error == once[name].scale_error for name in once)


@pytest.fixture(scope="module")
def run(run_matrix, backend_folder):
    folder = backend_folder({"larger": {"extends": "hf", "patches": {"after_build": ["slightly.larger"]}}})
    (folder / "slightly.py").write_text(PATCH)
    cells = "sweep.backends=[hf,larger]", "dtype=bf16", "checks=[logits,grads,step]"
    return run_matrix("--config-dir", folder, *cells, "dump=true")


@pytest.mark.parametrize("check", ["grads", "step"])
def test_a_small_fault_still_fails(run, check):
    row = run.row(check, backend="larger")
    assert (row["status"], row["where"]) == ("fail", "model.norm.weight")
    assert 1 < float(row["ratio"]) / float(row["limit"]) < 4


def judge_job(run, backend):
    return JudgeJob.read(
        run.out / "cells" / run.row("grads", backend=backend)["cell"] / "work" / "judge.json"
    )


def test_a_floor_that_was_lucky_raises_no_alarm(run, tmp_path):
    job = judge_job(run, "hf")
    file = shutil.copytree(job.reference, tmp_path / "reference") / "floors.json"
    errors = Floors.read(file).errors
    lucky = {key: each.but(rms=each.rms / 8) for key, each in errors.items() if "up_proj" in key}
    Floors(errors=errors | lucky).write(file)
    verdicts.run(job.but(reference=file.parent, folder=tmp_path))
    judged = Verdicts.read(tmp_path / "verdicts.json")
    assert [each.status for each in judged.checks] == ["pass"] * 3
    for result in judged.checks[1:]:
        assert result.ratio == pytest.approx(float(run.row(result.check, backend="hf")["ratio"]), rel=0.5)
        assert result.first_ratio > 5
        assert any(f"the floor of {result.check} is unsteady" in note for note in judged.notes)
    assert judged.checks[2].series["loss"].labels == ("1", "2", "3")


def test_a_step_that_fails_after_its_redraws_is_not_judged_a_third_time(run, tmp_path, monkeypatch):
    job, seeds, anew = judge_job(run, "larger"), [], comparison.rounding_anew
    monkeypatch.setattr(comparison, "rounding_anew", lambda *given: seeds.append(given[-1]) or anew(*given))
    verdicts.run(job.but(cell=job.cell.but(checks=("step",)), folder=tmp_path))
    assert seeds == list(range(NUM_REDRAWS))


def test_an_engines_stale_gradient_is_that_of_its_step_before(run):
    evidence = Evidence(judge_job(run, "hf"))
    older = Step(evidence, evidence.trace, FIRST_STEP, evidence.initial_masters()).after
    earlier = evidence.comparison.at(older, step_phase(1), {}).gradients(step_phase(1))
    comparer = evidence.comparer("step", evidence.comparison.at(older, step_phase(2), {}))
    assert stale_gradient(evidence, comparer, older, earlier) is earlier
    torch.testing.assert_close(stale_gradient(evidence, comparer, older, {}), earlier)
