"""litgpt, on the environment that `make stacks` builds."""

import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, last_line_of, python_of, trained_verdicts

PYTHON = python_of("litgpt")

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_passes_but_for_its_two_known_faults(run_matrix):
    run = run_matrix("+sweep=stack_litgpt")
    expected = {
        "stack_litgpt_lora": {"pass", "xfail"},
        "stack_litgpt_full": {"pass"},
        "stack_litgpt_pretrain": {"pass"},
        "stack_litgpt_token_mean": {"xfail"},
    }
    assert (run.code, trained_verdicts(run)) == (0, expected), run.stdout
    assert run.row("grads", backend="stack_litgpt_lora", layout="single")["status"] == "pass"


def test_a_planted_lora_scale_is_caught(run_planted):
    cells = [f"model=own backend={name} dtype=fp32" for name in ("stack_litgpt_lora", "litgpt_unscaled")]
    run = run_planted(cells, "checks=[grads]")
    assert trained_verdicts(run) == {"stack_litgpt_lora": {"pass"}, "litgpt_unscaled": {"fail"}}, run.stdout


def test_a_named_checkpoint_becomes_a_miniature_and_its_mean_is_named(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "litgpt", tmp_path / "work")
    (folder / "checkpoints" / "EleutherAI" / "pythia-1b").mkdir(parents=True)  # so that nothing is downloaded
    command = (
        "litgpt finetune EleutherAI/pythia-1b --data JSON --data.json_path tasks.jsonl "
        "--data.val_split_fraction 0.1 --data.prompt_style stablelm-zephyr --out_dir out/ours"
    )
    run = check_command(command, folder, PYTHON)
    row = run.row("grads", dtype="fp32")
    assert row["status"] == "fail" and "mean of microbatch means" in row["reason"], run.stdout
    assert "asked for pythia-1b, and got a miniature" in run.stdout
    assert not (folder / "out").exists()


def test_the_mean_is_wrong_without_matrix(tmp_path):
    assert float(last_line_of("litgpt_microbatch_means", PYTHON, tmp_path).split()[-1]) > 0.1


def test_recomputed_dropout_is_wrong_without_matrix(tmp_path):
    line = last_line_of("litgpt_recomputed_dropout", PYTHON, tmp_path)
    assert "no dropout: 0.000" in line and float(line.split()[-1]) > 0.05
