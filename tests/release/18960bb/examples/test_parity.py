"""matrix from pytest: `pytest examples/test_parity.py`."""

from pathlib import Path

import matrix
from matrix.conformance import BackendConformance


def test_gradients_survive_pipelining(tmp_path):
    rows = matrix.run(["model=qwen2", "layout=pp2", "backend=megatron", "checks=[grads]", f"out={tmp_path}"])
    assert list(rows.status) == ["pass"], rows.to_string()


class TestLogitsOnly(BackendConformance):
    backend = "logits_only"
    config_dir = Path(__file__).parent / "conf"
