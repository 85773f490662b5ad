"""The shipped example scripts, TRL's among them."""

from collections import Counter

import pytest

pytestmark = pytest.mark.evidence


def test_the_example_scripts_pass(run_matrix):
    run = run_matrix("+sweep=trainers")
    assert run.code == 0, run.stdout
    for check in ("weights", "layers", "loss", "grads", "step"):
        assert Counter(row["status"] for row in run.select(check=check)) == {"pass": 40}
    fused = {row["backend"] for row in run.select(check="logits", status="unsupported")}
    assert fused == {"script_trl", "script_lora", "script_dpo"}
