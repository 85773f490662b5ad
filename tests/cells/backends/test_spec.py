"""A class of the user's declares all that a shipped one can, and `packages` and `tolerances` take effect."""

import pytest

EXAMPLES = "--config-dir", "examples/conf"
OWN = {
    "backend/has_package.yaml": "extends: hf\npackages: [safetensors]",
    "backend/lacks_package.yaml": "extends: hf\npackages: [no-such-package]",
    "backend/borrows.yaml": "_target_: own_classes.Borrows",
    "backend/inherits.yaml": "_target_: own_classes.Inherits",
    "own_classes.py": """
from runners.backends.deepspeed.spec import DeepSpeedSpec
from runners.backends.hf.engine import HfEngine
class Borrows:
    spec = DeepSpeedSpec
    def forward(self): ...
class Inherits(HfEngine):
    def spec(self): ...
""",
    "sweep/ours.yaml": """
include:
  - {backend: averaged, layout: [dp2, tp2], dtype: [fp32, bf16]}
  - {backend: borrows, layout: tp2_pp2}
  - {backend: inherits, layout: dp2_zero1}
sweeps: [quick, loose, strict]
""",
    "sweep/quick.yaml": "backends: [has_package, lacks_package]\nchecks: [logits]",
    "sweep/loose.yaml": "backends: [nudged]\nchecks: [layers, logits]\ntolerances: {logits: {atol: 0.5}}",
    "sweep/strict.yaml": "backends: [hf]\nchecks: [logits]\ntolerances: {logits: {atol: 1e-9, rtol: 1e-9}}",
}


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    for name, text in OWN.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return run_matrix(*EXAMPLES, "--config-dir", "tests/support/conf", "--config-dir", folder, "+sweep=ours")


def test_a_class_reloads_into_the_layout_that_its_spec_names(run):
    statuses = run.statuses(backend="averaged", layout="dp2", dtype="fp32")
    assert statuses.pop("layers") == "unsupported"
    assert set(statuses.values()) == {"pass"}, run.stdout
    result = run.result(backend="averaged", layout="dp2", dtype="fp32")
    assert (run.out / "cells" / result["id"] / "reload-rank2.log").exists()


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ({"backend": "averaged", "layout": "dp2", "dtype": "bf16"}, "runs only in fp32"),
        ({"backend": "averaged", "layout": "tp2", "dtype": "fp32"}, "averaged has no tp"),
        ({"backend": "borrows"}, "AutoTP does not work inside its pipeline"),
        ({"backend": "inherits"}, "hf has only zero3"),
    ],
)
def test_a_class_declares_its_unsupported_cells(run, cell, reason):
    row = run.row("logits", **cell)
    assert row["status"] == "unsupported"
    assert reason in row["reason"]


def test_a_cell_runs_only_where_its_packages_are_installed(run):
    assert run.statuses(backend="has_package") == {"logits": "pass"}
    assert "safetensors" in run.result(backend="has_package")["versions"]
    row = run.row("logits", backend="lacks_package")
    assert (row["status"], row["reason"]) == ("skip", "no-such-package is not installed")


def test_tolerances_replace_the_floor_for_their_check_alone(run):
    assert run.statuses(backend="nudged") == {"layers": "fail", "logits": "pass"}
    row = run.row("logits", backend="hf")
    assert (row["status"], row["reason"]) == ("fail", "outside atol=1e-09, rtol=1e-09")
    assert "judged by a fixed atol and rtol" in run.stdout


@pytest.mark.parametrize(
    ("spec", "said"), [("absent.Spec", "Cannot load"), ("json.JSONDecoder", "not a subclass")]
)
def test_a_wrong_spec_is_refused(run_matrix, write, spec, said):
    folder = write("backend/ours.yaml", f"extends: hf\nspec: {spec}").parents[1]
    run = run_matrix("--config-dir", folder, "backend=ours", "dry_run=true")
    assert run.code == 2
    assert said in run.stderr
