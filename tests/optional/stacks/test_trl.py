"""TRL's own command line, in matrix's environment."""

import importlib.util
import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, trained_verdicts

HEALTHY = "", "_lora", "_zero", "_fsdp", "_dpo", "_grpo", "_reward"

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="no TRL")]


def test_the_sweep_passes(run_matrix):
    run = run_matrix("+sweep=stack_trl")
    expected = {f"stack_trl{name}": {"pass"} for name in HEALTHY}
    assert (run.code, trained_verdicts(run)) == (0, expected), run.stdout


def test_a_planted_beta_fails(run_planted):
    cells = [f"model=qwen2 backend={name} dtype=fp32" for name in ("stack_trl_dpo", "trl_other_beta")]
    run = run_planted(cells, "checks=[grads]")
    assert trained_verdicts(run) == {"stack_trl_dpo": {"pass"}, "trl_other_beta": {"fail"}}, run.stdout


def test_a_launch_command_is_cut_to_two_ranks_and_judged_in_both_dtypes(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "trl", tmp_path / "work")
    command = (
        "trl dpo --model_name_or_path Qwen2.5-0.5B-Instruct --dataset_name pairs --output_dir tuned "
        "--accelerate_config multi_gpu --num_processes 8"
    )
    run = check_command(command, folder)
    found = {(row["layout"], row["dtype"], row["status"]) for row in run.rows}
    assert found == {("dp2", "fp32", "pass"), ("dp2", "bf16", "pass")}, run.stdout
    assert not (folder / "tuned").exists()
