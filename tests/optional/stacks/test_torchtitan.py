"""torchtitan, on the environment that `make stacks` builds."""

import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, python_of, trained_verdicts

PYTHON = python_of("torchtitan")

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_passes_and_names_the_stand_in(run_matrix):
    run = run_matrix("+sweep=stack_torchtitan")
    assert (run.code, trained_verdicts(run)) == (0, {"stack_torchtitan": {"pass"}}), run.stdout
    assert "FlexAttention's backward pass cannot run on a CPU" in run.stdout


def test_planted_faults_in_its_chunked_loss_and_its_mask_are_caught(run_planted):
    expected = {
        "stack_torchtitan": {"pass"},
        "torchtitan_lost_chunk": {"fail"},
        "torchtitan_no_documents": {"fail"},
    }
    run = run_planted([f"model=own backend={name} dtype=fp32" for name in expected], "checks=[grads]")
    assert trained_verdicts(run) == expected, run.stdout


def test_llama3_8b_on_eight_ranks_becomes_a_miniature_on_two(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "torchtitan", tmp_path / "work")
    command = (
        "torchrun --nproc_per_node 8 -m torchtitan.train --module llama3 --config llama3_8b "
        "--hf_assets_path tokenizer --dataloader.dataset c4_test --dataloader.dataset_path texts "
        "--training.seq_len 32"
    )
    run = check_command(command, folder, PYTHON)
    found = {(row["layout"], row["dtype"], row["status"]) for row in run.rows}
    assert found == {("dp2_zero3", "fp32", "pass"), ("dp2_zero3", "bf16", "pass")}, run.stdout
    assert "asked for llama3 8B, and got a miniature" in run.stdout
    assert not (folder / "outputs").exists()
