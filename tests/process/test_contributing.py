"""Changes to matrix itself, made in a copy of the checkout."""

import re
import shutil

import pytest

from matrix.config.files.paths import ROOT

pytestmark = pytest.mark.commands

CELLS = "--config-dir", ROOT / "tests" / "support" / "conf", "backend=megatron,wrong_theta", "checks=[greedy]"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """With the example check added as its own text says: one file, and one line."""
    folder, example = tmp_path_factory.mktemp("checkout"), ROOT / "examples" / "checks" / "greedy.py"
    for package in ("matrix", "runners", "reports", "conf"):
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(example, folder / "runners" / "judge" / "checks")
    (line,) = re.findall(r"^ +CheckSpec\(.*\n", example.read_text(), re.MULTILINE)
    table = folder / "runners" / "declared" / "check_specs.py"
    table.write_text(table.read_text().replace("_TABLE = (\n", f"_TABLE = (\n{line}"))
    return folder


@pytest.fixture(scope="module")
def run_copy(run_matrix, checkout, tmp_path_factory):
    env = {"XDG_CACHE_HOME": str(checkout / "cache")}
    return lambda *arguments, **options: run_matrix(*CELLS, *arguments, cwd=checkout, env=env, **options)


@pytest.fixture(scope="module")
def first(run_copy):
    return run_copy()


def test_a_new_check_passes_a_right_cell_and_fails_a_wrong_one(first):
    assert first.statuses(backend="megatron") == {"greedy": "pass"}
    assert first.statuses(backend="wrong_theta") == {"greedy": "fail"}
    assert "below the best" in first.row("greedy", backend="wrong_theta")["reason"]


def test_the_cache_and_resume_notice_an_edit_to_a_check(checkout, run_copy, first, tmp_path):
    check = checkout / "runners" / "judge" / "checks" / "greedy.py"
    check.write_text(check.read_text().replace("below the best", "under the best"))
    assert len(list(checkout.glob("cache/matrix/reference-*/"))) == 1
    resumed = run_copy("resume=true", out=shutil.copytree(first.out, tmp_path / "out"))
    assert "under the best" in resumed.row("greedy", backend="wrong_theta")["reason"]
    assert len(list(checkout.glob("cache/matrix/reference-*/"))) == 2
