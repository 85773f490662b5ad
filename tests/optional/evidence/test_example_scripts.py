"""The shipped example scripts, TRL's among them."""

from collections import Counter

import pytest

FUSED = {"script_trl", "script_lora", "script_dpo", "script_grpo"}  # TRL never makes the logits


@pytest.mark.parametrize(
    ("arguments", "num_cells"),
    [
        pytest.param(
            [f"backend={','.join(sorted(FUSED))}", "layout=dp2"], 8, id="trl", marks=pytest.mark.evidence
        ),
        pytest.param([], 70, id="all", marks=pytest.mark.trainers),
    ],
)
def test_the_example_scripts_pass(run_matrix, arguments, num_cells):
    run = run_matrix("+sweep=trainers", *arguments)
    assert run.code == 0, run.stdout
    for check in ("weights", "layers", "loss", "grads", "step"):
        assert Counter(row["status"] for row in run.select(check=check)) == {"pass": num_cells}
    assert {row["backend"] for row in run.select(check="logits", status="unsupported")} == FUSED
    resumed = {row["backend"] for row in run.select(check="reload", status="pass")}
    assert resumed == {"script_resume", "script_trainer_resume"} & {row["backend"] for row in run.rows}
