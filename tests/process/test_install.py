import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.commands


def test_a_wheel_runs_beside_the_users_own_conf_and_runners(run_matrix, tmp_path, write):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True
    )
    for package in ("conf", "runners", "reports"):
        write(f"project/{package}/__init__.py", "raise SystemExit('the wrong package was imported')")
    write("project/conf/backend/ours.yaml", "extends: hf\npatches: {after_build: [mine.where]}")
    write("project/mine.py", "import runners\ndef where(): print(runners.__file__)")
    arguments = "--config-dir", "conf", "backend=ours", "checks=[logits]"
    run = run_matrix(*arguments, cwd=tmp_path / "project", env={"PYTHONPATH": str(site)})
    assert run.code == 0, run.stdout + run.stderr
    assert str(site) in run.result()["log_tail"]
