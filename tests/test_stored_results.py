"""Results that a release stored must open, whole, in every later one. Never edit these folders."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize("stored", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda p: p.name)
def test_a_stored_run_gives_the_table_that_it_gave(run_matrix, stored, tmp_path):
    run = run_matrix(shutil.copytree(stored, tmp_path / "stored"), module="matrix.merge")
    assert (run.out / "parity.csv").read_bytes() == (stored / "parity.csv").read_bytes()
