import shutil

import pytest

from runners.declared.phases import FIRST_STEP
from runners.jobs.outputs import Verdicts
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import JudgeJob, MiniatureJob
from runners.judge import verdicts
from runners.judge.floors.redraws import NUM_REDRAWS
from runners.judge.reference.comparison import Comparison
from runners.judge.reference.tensors import Floors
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
    cells = "sweep.backends=[hf,larger]", "dtype=bf16", "checks=[logits,grads]"
    return run_matrix("--config-dir", folder, *cells, "dump=true")


def test_a_small_fault_still_fails(run):
    row = run.row("grads", backend="larger")
    assert (row["status"], row["where"]) == ("fail", "model.norm.weight")
    assert 1 < float(row["ratio"]) / float(row["limit"]) < 4


def test_a_floor_that_was_lucky_raises_no_alarm(run, tmp_path):
    row = run.row("grads", backend="hf")
    job = JudgeJob.read(run.out / "cells" / row["cell"] / "work" / "judge.json")
    file = shutil.copytree(job.reference, tmp_path / "reference") / "floors.json"
    errors = Floors.read(file).errors
    lucky = {key: each.but(rms=each.rms / 8) for key, each in errors.items() if "up_proj" in key}
    Floors(errors=errors | lucky).write(file)
    verdicts.run(job.but(reference=file.parent, folder=tmp_path))
    judged = Verdicts.read(tmp_path / "verdicts.json")
    assert [each.status for each in judged.checks] == ["pass", "pass"]
    assert judged.checks[1].ratio == pytest.approx(float(row["ratio"]), rel=0.5)
    assert any("the floor of grads is unsteady" in note for note in judged.notes)
