"""The `paddle` backend, on the environment that `make paddle` builds."""

import subprocess
import sys

import pytest

from matrix.config.files.paths import ROOT

PYTHON = ROOT / ".venv-paddle" / "bin" / "python"
CHECKS = "weights", "layers", "logits"

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not PYTHON.exists(), reason="run `make paddle`")]

CORRECT = [
    "model=llama backend=paddle layout=single input=padded",
    "model=llama backend=paddle layout=tp2 input=packed",
    "model=llama_linear backend=paddle layout=tp2 input=random",
]
PIPELINES = [
    "model=llama_linear backend=paddle layout=pp2",
    "model=llama backend=paddle_loopback layout=tp2_pp2",
]
PLANTED = [
    "model=llama backend=paddle_nudged layout=single",
    "model=llama backend=paddle_bad_shard layout=tp2",
]
UNSUPPORTED = {
    "model=llama backend=paddle layout=pp3": "more than 2 stages",
    "model=llama backend=paddle dtype=bf16": "no matrix product in bf16",
    "model=qwen2 backend=paddle layout=tp3": "8 heads do not divide",
}


def axes(cell):
    return dict(word.split("=") for word in cell.split())


@pytest.fixture(scope="module")
def run(run_planted):
    return run_planted([*CORRECT, *PIPELINES, *PLANTED, *UNSUPPORTED], f"checks=[{','.join(CHECKS)}]")


@pytest.mark.parametrize("cell", CORRECT)
def test_a_correct_cell_passes(run, cell):
    assert run.statuses(**axes(cell)) == dict.fromkeys(CHECKS, "pass"), run.stdout


@pytest.mark.parametrize("cell", PIPELINES)
def test_a_pipeline_is_right_but_for_its_rope_and_listens_only_on_loopback(run, cell):
    assert run.statuses(**axes(cell)) == {"weights": "pass", "layers": "xfail", "logits": "xfail"}, run.stdout


def test_a_planted_fault_fails_at_its_layer(run):
    assert run.statuses(backend="paddle_nudged") == {"weights": "pass", "layers": "fail", "logits": "fail"}
    assert run.row("layers", backend="paddle_nudged")["where"] == "model.layers.2.mlp"


def test_one_ranks_shard_must_be_bit_equal(run):
    row = run.row("weights", backend="paddle_bad_shard")
    assert (row["status"], row["where"]) == ("fail", "model.layers.1.self_attn.o_proj.weight")


@pytest.mark.parametrize("cell", UNSUPPORTED)
def test_what_the_cpu_build_cannot_do_is_unsupported(run, cell):
    row = run.row("logits", **axes(cell))
    assert row["status"] == "unsupported"
    assert UNSUPPORTED[cell] in row["reason"]


def test_a_checkpoint_in_bf16_shards_passes_and_is_left_as_it_was(run_matrix, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    files = set(tmp_path.iterdir())
    run = run_matrix(f"model={tmp_path}", "backend=paddle", "layout=tp2", f"checks=[{','.join(CHECKS)}]")
    assert run.statuses() == dict.fromkeys(CHECKS, "pass"), run.stdout
    assert set(tmp_path.iterdir()) == files


def test_without_paddle_a_cell_is_a_skip(run_matrix, write):
    folder = write("backend/absent.yaml", f"extends: paddle\npython: {sys.executable}").parents[1]
    row = run_matrix("--config-dir", folder, "model=llama", "backend=absent").row("logits")
    assert (row["status"], row["reason"]) == ("skip", "paddlepaddle is not installed")


def test_the_script_shows_the_engines_faults():
    script = ROOT / "examples" / "engine_faults" / "paddle_llama.py"
    done = subprocess.run([PYTHON, script], capture_output=True, text=True)
    assert "scaled: 1.908  other theta: 0.811  plain: 0.000" in done.stdout, done.stderr
    assert "padding token: 0.000  other token: 1.000" in done.stdout
    assert "of 32: False  of 16: True" in done.stdout
