"""What the tests of the stacks that are built on the Trainer share."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from matrix.config.files.paths import ROOT
from tests.support.runs import run_in_own_process

_CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


def python_of(stack):
    return ROOT / ".engines" / "stacks" / stack / "bin" / "python"


def trained_verdicts(run):
    """By backend, the statuses of `grads` and `step` in its cells."""
    verdicts = defaultdict(set)
    for row in run.select(check="grads") + run.select(check="step"):
        verdicts[row["backend"]].add(row["status"])
    return verdicts


def check_command(command, folder, python=Path(sys.executable)):
    """Runs matrix.check in the folder, where `Qwen2.5-0.5B-Instruct` is a checkpoint with no weights."""
    (checkpoint := folder / "Qwen2.5-0.5B-Instruct").mkdir()
    (checkpoint / "config.json").write_text(json.dumps(_CONFIG))
    env = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    out = folder.parent / "out"
    words = [f"out={out}", "checks=[grads]", "--", *command.split()]
    return run_in_own_process("matrix.check", words, out, folder, env | {"HF_HUB_OFFLINE": "1"})


def last_line_of(example, python, folder):
    script = ROOT / "examples" / "engine_faults" / f"{example}.py"
    done = subprocess.run([python, script], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]
