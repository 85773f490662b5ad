"""verl's SFT trainer, on the environment that `make stacks` builds."""

import re
import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, last_line_of, python_of, trained_verdicts

PYTHON = python_of("verl")

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_passes_but_for_ulysses_with_sdpa(run_matrix):
    run = run_matrix("+sweep=stack_verl")
    expected = {f"stack_verl{name}": {"pass"} for name in ("", "_lora", "_padded")}
    assert (run.code, trained_verdicts(run)) == (0, expected | {"stack_verl_sdpa": {"xfail"}}), run.stdout


def test_a_planted_fault_of_ulysses_is_caught(run_planted):
    backends = "stack_verl", "verl_unscaled_gather"
    cells = [f"model=qwen2 backend={name} layout=cp2 dtype=fp32" for name in backends]
    run = run_planted(cells, "checks=[grads]")
    assert trained_verdicts(run) == {"stack_verl": {"pass"}, "verl_unscaled_gather": {"fail"}}, run.stdout


def test_a_job_script_is_cut_to_two_ranks_and_judged_in_both_dtypes(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "verl", tmp_path / "work")
    run = check_command("bash sft.sh 8 . Qwen2.5-0.5B-Instruct bf16 trainer.save_freq=1", folder, PYTHON)
    found = {(row["layout"], row["dtype"], row["status"]) for row in run.rows}
    assert found == {("dp2_zero3", "fp32", "pass"), ("dp2_zero3", "bf16", "pass")}, run.stdout
    assert not (folder / "chats.parquet").exists()


def test_ulysses_with_sdpa_is_wrong_without_matrix(tmp_path):
    shown = last_line_of("verl_ulysses_sdpa", PYTHON, tmp_path)
    assert re.search(r"found: (?!0\.0)\S+  from its part alone: 0.000", shown)
