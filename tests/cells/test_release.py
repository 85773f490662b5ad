"""What was written against a release keeps working. Never edit the folders `release` and `stored`."""

import pkgutil
import re
import shlex
import shutil
import sys

import pytest

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from tests.conftest import ROOT
from tests.support.engine_versions import HAS_OLD_MEGATRON

RELEASE = ROOT / "tests" / "release"
CONF = {"dc96ada": RELEASE / "examples" / "conf", "18960bb": RELEASE / "18960bb" / "examples" / "conf"}
TUTORIAL = (RELEASE / "18960bb" / "docs" / "tutorial.md").read_text()


@pytest.mark.parametrize("release", CONF)
def test_a_releases_examples_run_unchanged(run_matrix, release):
    backends = ["recompute", "own_norm", "deep_taps", "logits_only"]
    if HAS_OLD_MEGATRON:
        backends.append("mbridge")
    arguments = "+sweep=own_code", f"backend={','.join(backends)}", "layout=single", "checks=[logits]"
    run = run_matrix("--config-dir", CONF[release], *arguments)
    assert {row["backend"]: row["status"] for row in run.rows} == dict.fromkeys(backends, "pass"), run.stdout


def test_the_released_spec_and_options_files_run_unchanged(run_planted):
    cells = [
        "backend=averaged layout=dp2",
        "backend=our_ds_config layout=dp2_zero2",
        "backend=our_flags layout=tp2_sp dtype=bf16",
    ]
    run = run_planted(cells, "--config-dir", CONF["18960bb"], "checks=[logits,grads]")
    assert [row["status"] for row in run.rows] == ["pass"] * 6, run.stdout


@pytest.mark.slow
def test_the_released_sweep_of_own_code_passes_every_check(run_matrix):
    run = run_matrix("--config-dir", CONF["18960bb"], "+sweep=own_code")
    assert run.code == 0, run.stdout
    assert {row["backend"] for row in run.select(check="reload", status="pass")} == {
        "recompute",
        "own_norm",
        "deep_taps",
    }


@pytest.mark.parametrize("release", CONF)
def test_a_releases_other_backend_files_take_their_variables(release, monkeypatch):
    monkeypatch.setenv("CONVERTED", sys.prefix)
    monkeypatch.setenv("OTHER_DEEPSPEED", sys.prefix)
    monkeypatch.setenv("OTHER_PYTHON", sys.executable)
    catalog = Catalog([CONF[release]])
    backends = [load_backend(catalog, name) for name in ("converted", "other_deepspeed", "other_python")]
    converted, other_deepspeed, other_python = backends
    assert converted.checkpoint.samefile(sys.prefix)
    assert other_deepspeed.env["PYTHONPATH"] == sys.prefix
    assert str(other_python.python) == sys.executable
    assert all(pkgutil.resolve_name(backend.spec).reports_layers for backend in backends)


def test_the_released_file_that_installs_deepspeed_loads():
    assert load_backend(Catalog([CONF["18960bb"]]), "old_deepspeed").pip == ("deepspeed==0.19.2",)


def test_a_file_that_names_a_shipped_class_gets_its_spec(write):
    folder = write("backend/ours.yaml", "_target_: runners.backends.hf.engine.HfEngine").parents[1]
    assert load_backend(Catalog([folder]), "ours").spec == "runners.backends.hf.spec.HfSpec"


@pytest.fixture
def follow_tutorial(run_matrix, tmp_path):
    """Runs one of the tutorial's commands on its port, after the first `num_fixes` of its diffs."""

    def follow(command, num_fixes):
        folder = shutil.copytree(RELEASE / "18960bb" / "examples" / "tutorial", tmp_path / str(num_fixes))
        port = (folder / "qwen2_port.py").read_text()
        for diff in re.findall(r"```diff\n(.*?)```", TUTORIAL, re.DOTALL)[:num_fixes]:
            lines = diff.splitlines(keepends=True)
            before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert before in port
            port = port.replace(before, after)
        (folder / "qwen2_port.py").write_text(port)
        typed = re.findall(r"^python -m matrix (.*) out=\S+$", TUTORIAL, re.MULTILINE)[command]
        return run_matrix(*(folder if word == "my_port" else word for word in shlex.split(typed)))

    return follow


def failures(run):
    return {(row["layout"], row["check"]): row["where"] for row in run.select(status="fail")}


def test_the_released_tutorial_finds_each_mistake_in_turn(follow_tutorial):
    first = follow_tutorial(command=0, num_fixes=0)
    assert first.code == 1
    assert failures(first) == {
        ("single", "layers"): "model.layers.0.self_attn",
        ("single", "logits"): "lm_head",
        ("tp2", "weights"): "model.layers.0.mlp.gate_proj.weight",
        ("tp2", "layers"): "model.layers.0.self_attn",
        ("tp2", "logits"): "lm_head",
    }
    assert failures(follow_tutorial(command=0, num_fixes=1)) == {
        ("tp2", "weights"): "model.layers.0.mlp.gate_proj.weight",
        ("tp2", "layers"): "model.layers.0.mlp",
        ("tp2", "logits"): "lm_head",
    }
    assert follow_tutorial(command=0, num_fixes=2).code == 0


@pytest.mark.slow
def test_the_released_tutorial_ends_with_every_check_passed(follow_tutorial):
    run = follow_tutorial(command=1, num_fixes=2)
    assert run.code == 0, run.stdout
    assert "6 cells: 6 pass. 48 checks: 44 pass, 4 unsupported." in run.stdout
