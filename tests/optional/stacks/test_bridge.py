"""Megatron Bridge: its sweep, a planted fault, and a loop of one's own on a model from `AutoBridge`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[3]
BIN = ROOT / ".engines/stacks/bridge/bin"
pytestmark = [
    pytest.mark.stacks,
    pytest.mark.skipif(not BIN.exists(), reason="run `make stacks STACKS=bridge`"),
]


def test_each_cell_of_the_sweep_passes(run_matrix):
    run = run_matrix("+sweep=stack_bridge")
    assert {row["status"] for row in run.rows} == {"pass", "unsupported"}, run.stdout
    assert [row["status"] for row in run.select(check="step")] == ["pass"] * 3


def test_a_wrong_conversion_is_caught(run_planted):
    run = run_planted([f"backend={name} checks=[weights]" for name in ("stack_bridge_sft", "planted_bridge")])
    assert run.statuses(backend="stack_bridge_sft") == {"weights": "pass"}, run.stdout
    row = run.row("weights", backend="planted_bridge")
    assert row["status"] == "fail", run.stdout
    assert row["where"].endswith(("k_proj.weight", "v_proj.weight"))


def test_a_command_on_a_large_checkpoint_is_judged_as_a_miniature(tmp_path):
    config = yaml.safe_load((ROOT / "conf/model/qwen2.yaml").read_text())["config"]
    sizes = {"num_hidden_layers": 28, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 1024}
    config |= sizes | {"architectures": ["Qwen2ForCausalLM"], "dtype": "bfloat16"}
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text(json.dumps(config))
    script = ROOT / "tests/support/conf/scripts/bridge_loop.py"
    command = ["torchrun", "--nproc-per-node", "4", script, "large"]
    done = subprocess.run(
        [sys.executable, "-m", "matrix.check", "out=out", "checks=[weights,grads]", "--", *command],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    printed = done.stdout + done.stderr
    assert done.returncode == 0, printed
    assert "at tp2, cut from 4 ranks" in printed
    assert "2 cells: 2 pass" in printed
    assert "draws its own weights" not in printed
