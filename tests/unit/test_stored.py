"""Results that a release stored still open whole. Each folder of `stored` is what that commit wrote."""

import json
import shutil

import pytest

from matrix import merge
from matrix.running.out import read_plan
from runners.result import CellResult
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored"
RUNS = sorted(folder.name for folder in STORED.iterdir())
RESULTS = sorted(str(file.relative_to(STORED)) for file in STORED.glob("*/cells/*/result.json"))


def leaves(data, path=()):
    """Every value in the JSON data, by its path."""
    if not (isinstance(data, dict | list) and data):
        return {path: data}
    children = data.items() if isinstance(data, dict) else enumerate(data)
    return {inner: leaf for key, child in children for inner, leaf in leaves(child, (*path, key)).items()}


def require_whole(file, record):
    stored, opened = leaves(json.loads(file.read_text())), leaves(json.loads(record.model_dump_json()))
    assert {path: opened.get(path, "lost") for path in stored} == stored


@pytest.mark.parametrize("file", RESULTS)
def test_every_field_of_a_result_survives(file):
    require_whole(STORED / file, CellResult.read(STORED / file))


@pytest.mark.parametrize("run", RUNS)
def test_every_field_of_a_plan_survives(run):
    require_whole(STORED / run / "plan.json", read_plan(STORED / run))


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_gives_the_table_that_it_gave(run, tmp_path):
    merge.main([str(shutil.copytree(STORED / run, tmp_path / "stored")), "--out", str(tmp_path / "out")])
    now, then = (
        (folder / "parity.csv").read_bytes().splitlines() for folder in (tmp_path / "out", STORED / run)
    )
    # A later release may add columns, but only at the end.
    assert all((new + b",").startswith(old + b",") for new, old in zip(now, then, strict=True))


@pytest.mark.parametrize("release", ["dc96ada", "18960bb"])
def test_each_release_left_a_result_of_each_status(release):
    results = [CellResult.read(file) for file in STORED.glob(f"{release}/cells/*/result.json")]
    statuses = {check.status for result in results for check in result.checks}
    assert statuses == {"pass", "fail", "xfail", "error", "unsupported", "skip"}
