"""ms-swift, on the environment that `make stacks` builds."""

import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, last_line_of, python_of, trained_verdicts

PYTHON = python_of("swift")
HEALTHY = "", "_lora", "_packing", "_zero", "_fsdp", "_ulysses"

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_passes_but_for_label_smoothing(run_matrix):
    run = run_matrix("+sweep=stack_swift")
    expected = {f"stack_swift{name}": {"pass"} for name in HEALTHY} | {"stack_swift_smoothing": {"xfail"}}
    assert (run.code, trained_verdicts(run)) == (0, expected), run.stdout
    assert "Flash attention's kernel cannot run on a CPU" in run.stdout


def test_a_planted_mean_of_means_is_named(run_planted):
    cells = [f"model=qwen2 backend={name} dtype=fp32" for name in ("stack_swift_lora", "swift_mean_of_means")]
    run = run_planted(cells, "checks=[grads]")
    assert trained_verdicts(run) == {"stack_swift_lora": {"pass"}, "swift_mean_of_means": {"fail"}}, (
        run.stdout
    )
    assert "mean of microbatch means" in run.row("grads", backend="swift_mean_of_means")["reason"]


def test_a_launch_command_is_cut_to_two_ranks_and_judged_in_both_dtypes(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "swift", tmp_path / "work")
    command = (
        "NPROC_PER_NODE=8 swift sft --model Qwen2.5-0.5B-Instruct --dataset chats.jsonl --tuner_type lora "
        "--torch_dtype bfloat16 --gradient_accumulation_steps 16 --system Add. --output_dir output"
    )
    run = check_command(command, folder, PYTHON)
    found = {(row["layout"], row["dtype"], row["status"]) for row in run.rows}
    assert found == {("dp2", "fp32", "pass"), ("dp2", "bf16", "pass")}, run.stdout
    assert not (folder / "output").exists()


def test_label_smoothing_is_wrong_without_matrix(tmp_path):
    assert last_line_of("swift_smoothing", PYTHON, tmp_path).endswith("plain: 1.000  smoothed: 4.000")
