"""The doors of a backend file: the examples pass, and a door that was not really used does not."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.engine_versions import HAS_OLD_MEGATRON

EXAMPLES = "--config-dir", "examples/conf"
OLD_DEEPSPEED = Path(sys.prefix) / "deepspeed-0.19.2"


@pytest.fixture(scope="module")
def examples(run_matrix):
    more = "{backend:mbridge,layout:[single,tp2]}," * HAS_OLD_MEGATRON + "{backend:logits_only,layout:single}"
    more += ",{backend:[port,port_fixed],layout:tp2}"
    checks = "checks=[weights,layers,logits,grads]"
    return run_matrix(
        *EXAMPLES,
        "--config-dir",
        "examples/tutorial",
        "+sweep=own_code",
        f"sweep.include=[{more}]",
        checks,
        "dump=true",
    )


def test_the_examples_pass(examples):
    failing = {row["backend"] for row in examples.rows if row["status"] != "pass"}
    assert failing == {"port", "logits_only"}, examples.stdout
    assert examples.statuses(backend="logits_only") == {
        "weights": "unjudged",
        "layers": "unjudged",
        "logits": "pass",
        "grads": "unjudged",
    }
    layers = examples.result(backend="deep_taps")["checks"][1]["series"]["error by layer"]["labels"]
    assert layers[-4:-1] == [f"model.layers.3.{name}" for name in ("self_attn", "mlp.down_proj", "mlp")]


def test_the_tutorial_finds_both_mistakes_and_its_fix_passes(examples):
    assert examples.row("weights", backend="port")["where"] == "model.layers.0.mlp.gate_proj.weight"
    assert examples.row("layers", backend="port")["where"] == "model.layers.0.self_attn"
    assert set(examples.statuses(backend="port_fixed").values()) == {"pass"}


@pytest.mark.skipif(not HAS_OLD_MEGATRON, reason="mbridge 0.15 does not import beside a newer megatron-core")
def test_an_outside_converter_builds_and_exports(examples):
    assert set(examples.statuses(backend="mbridge", layout="tp2").values()) == {"pass"}
    assert examples.result(backend="mbridge", layout="tp2")["engine"]["layer_spec"] == "bridge.build"


def test_a_job_runs_in_the_foreground_under_a_debugger(examples, write):
    spec = examples.out / "cells" / examples.row("logits", backend="logits_only")["cell"] / "work/ranks.json"
    plugin = write("stop.py", "def here():\n    answer = 6 * 7\n    breakpoint()\n")
    spec.write_text(spec.read_text().replace('"before_build": []', '"before_build": ["stop.here"]'))
    done = subprocess.run(
        [sys.executable, "-m", "runners.worker", spec],
        env={**os.environ, "PYTHONPATH": str(plugin.parent)},
        input="p answer\nc\n",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "(Pdb) 42" in done.stdout
    assert "phase forward" in done.stdout


@pytest.fixture(scope="module")
def misused(run_planted):
    backends = "unknown_option,unknown_deepspeed_option,dead_tap,bad_export,patched_early,hidden,bad_import"
    return run_planted([f"backend=[{backends}]"], "checks=[weights,layers]")


@pytest.mark.parametrize(
    ("backend", "check", "status", "said"),
    [
        ("unknown_option", "layers", "error", "Did you mean 'rotary_base'?"),
        ("unknown_deepspeed_option", "layers", "error", "Did you mean 'gradient_clipping'?"),
        ("dead_tap", "layers", "error", "decoder.layers.*.attention names no module"),
        ("bad_import", "layers", "error", "No module named 'absent_kernels'"),
        ("hidden", "layers", "error", "hides"),
        ("bad_export", "weights", "fail", "model.norm.weight in the export, no rank has it"),
        ("patched_early", "layers", "fail", "model.layers.0.mlp "),
    ],
)
def test_what_did_not_work_does_not_pass(misused, backend, check, status, said):
    row = misused.row(check, backend=backend)
    assert row["status"] == status
    assert said in f"{row['where']} {row['reason']}"


@pytest.mark.slow
@pytest.mark.skipif(not OLD_DEEPSPEED.exists(), reason="`make test-slow` installs the older DeepSpeed")
def test_two_versions_of_deepspeed_stand_side_by_side(run_matrix, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "shared.pth").write_text(
        f"{OLD_DEEPSPEED}\n{sysconfig.get_path('purelib')}"
    )
    env = {"OTHER_DEEPSPEED": str(OLD_DEEPSPEED), "OTHER_PYTHON": str(tmp_path / "bin/python")}
    run = run_matrix(*EXAMPLES, "+sweep=upgrade", "sweep.include=[{backend:other_python}]", env=env)
    assert (
        run.statuses(backend="deepspeed")
        == run.statuses(backend="other_python")
        == {"logits": "pass", "grads": "pass"}
    )
    assert run.statuses(backend="other_deepspeed") == {"logits": "pass", "grads": "fail"}
    grads = run.row("grads", backend="other_deepspeed")
    assert "0.25 × expected, in 25 of 51 parameters" in grads["reason"]
    assert grads["where"].startswith(("model.embed_tokens", "model.layers.0.", "model.layers.1."))
    for backend in ("other_deepspeed", "other_python"):
        assert run.result(backend=backend)["versions"]["deepspeed"] == "0.19.2"
