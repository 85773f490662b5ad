"""The classes for vLLM and SGLang, against a stand-in. This shows nothing about those engines."""

import pytest

from tests.conftest import SUPPORT

pytestmark = pytest.mark.engines
STAND_IN = SUPPORT / "stand_in.py"


def test_sync_reaches_a_server_and_sees_stale_weights(run_matrix, write, tmp_path):
    samplers = {"a": ("vllm", "updates"), "b": ("sglang", "updates"), "c": ("vllm", "keeps_weights")}
    for name, (engine, habit) in samplers.items():
        serve = f"serve: python {STAND_IN} {habit} {{port}} {tmp_path} {{model}}"
        spec = "spec: stand_in_spec.OnCpu"
        write(f"backend/server_{name}.yaml", f"extends: {engine}\n{serve}\n{spec}")
        write(f"backend/{name}.yaml", f"extends: hf\nsampler: server_{name}")
    write(
        "stand_in_spec.py",
        "from runners.backends.server.spec import GpuServerSpec\n"
        "class OnCpu(GpuServerSpec): needs_gpu = False",
    )
    run = run_matrix("--config-dir", tmp_path, "backend=a,b,c", "dtype=fp32", "checks=[sync]", "new_tokens=4")
    assert {row["backend"]: row["status"] for row in run.rows} == {"a": "pass", "b": "pass", "c": "fail"}, (
        run.stdout
    )
    assert "old weights" in run.row("sync", backend="c")["reason"]
