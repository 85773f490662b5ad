"""LLaMA-Factory, on the environment that `make stacks` builds."""

import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, last_line_of, python_of, trained_verdicts

PYTHON = python_of("llamafactory")
HEALTHY = "", "_lora", "_zero", "_fsdp"

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_passes_but_for_two_known_faults(run_matrix):
    run = run_matrix("+sweep=stack_llamafactory")
    expected = {f"stack_llamafactory{name}": {"pass"} for name in HEALTHY}
    expected |= {f"stack_llamafactory_{name}": {"xfail"} for name in ("smoothing", "flash")}
    assert (run.code, trained_verdicts(run)) == (0, expected), run.stdout


def test_a_planted_leak_between_packed_documents_fails_at_the_first_attention(run_planted):
    cells = [
        f"model=qwen2 backend={name} dtype=fp32" for name in ("stack_llamafactory", "llamafactory_leaks")
    ]
    run = run_planted(cells, "checks=[layers]")
    assert run.statuses(backend="stack_llamafactory") == {"layers": "pass"}, run.stdout
    row = run.row("layers", backend="llamafactory_leaks")
    assert (row["status"], row["where"]) == ("fail", "model.layers.0.self_attn"), run.stdout


def test_a_launch_command_is_cut_to_two_ranks_and_keeps_its_zero_stage(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "llamafactory", tmp_path / "work")
    command = (
        "FORCE_TORCHRUN=1 NPROC_PER_NODE=8 llamafactory-cli train sft.yaml "
        "model_name_or_path=Qwen2.5-0.5B-Instruct deepspeed=zero3.json bf16=true"
    )
    run = check_command(command, folder, PYTHON)
    found = {(row["layout"], row["dtype"], row["status"]) for row in run.rows}
    assert found == {("dp2_zero3", "fp32", "pass"), ("dp2_zero3", "bf16", "pass")}, run.stdout
    assert not (folder / "saves").exists()


def test_label_smoothing_is_wrong_without_matrix(tmp_path):
    shown = last_line_of("transformers_trainer_smoothing", PYTHON, tmp_path)
    assert shown.endswith("plain: 1.000  smoothed: 4.000")


def test_flash_attention_raises_without_matrix(tmp_path):
    shown = last_line_of("transformers_flash_sinks", PYTHON, tmp_path)
    assert shown.endswith("with sinks: runs  without: AttributeError")
