"""Axolotl, on the environment that `make stacks` builds."""

import re
import shutil

import pytest

from matrix.config.files.paths import CONF
from tests.support.chat_stacks import check_command, last_line_of, python_of, trained_verdicts

PYTHON = python_of("axolotl")

pytestmark = [pytest.mark.stacks, pytest.mark.skipif(not PYTHON.exists(), reason="run `make stacks`")]


def test_the_sweep_shows_only_the_known_fault(run_matrix):
    run = run_matrix("+sweep=stack_axolotl")
    expected = {f"stack_axolotl_{name}": {"xfail"} for name in ("lora", "fsdp", "zero")}
    assert (run.code, trained_verdicts(run)) == (0, expected), run.stdout
    assert {row["status"] for row in run.select(check="logits")} == {"pass"}
    assert "The Triton kernel for the activation in Axolotl's fused LoRA cannot run" in run.stdout


def test_the_known_fault_does_not_hide_a_planted_one(run_planted):
    backends = "stack_axolotl_lora", "axolotl_shrunk_gradient"
    run = run_planted([f"model=qwen2 backend={name} dtype=fp32" for name in backends], "checks=[grads]")
    assert trained_verdicts(run) == {"stack_axolotl_lora": {"xfail"}, "axolotl_shrunk_gradient": {"fail"}}
    assert "with the known fault avoided" in run.row("grads", backend="axolotl_shrunk_gradient")["reason"]


def test_a_launch_command_fails_for_its_mean_of_means(tmp_path):
    folder = shutil.copytree(CONF / "stacks" / "axolotl", tmp_path / "work")
    command = (
        "axolotl train sft.yml --base-model Qwen2.5-0.5B-Instruct --output-dir output --bf16 auto "
        "--adapter lora --lora-r 4 --lora-alpha 8 --lora-target-linear"
    )
    run = check_command(command, folder, PYTHON)
    assert {(row["dtype"], row["status"]) for row in run.rows} == {("fp32", "fail"), ("bf16", "fail")}
    assert "mean of microbatch means" in run.row("grads", dtype="fp32")["reason"]
    assert not (folder / "output").exists()


def test_the_mean_of_means_shows_without_matrix(tmp_path):
    shown = last_line_of("axolotl_microbatch_means", PYTHON, tmp_path)
    assert re.search(r"Axolotl: (?!0\.0)\S+  Trainer: 0.000", shown)


def test_zero3_with_auto_computes_in_fp32_without_matrix(tmp_path):
    shown = last_line_of("axolotl_zero3_fp32", PYTHON, tmp_path)
    assert shown.endswith("true: torch.bfloat16  auto: torch.float32")
