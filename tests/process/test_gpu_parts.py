"""`make wheels` and `make test-gpu` waste no borrowed machine."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.conftest import ROOT

RELEASE = f"{sys.version_info.major}.{sys.version_info.minor}"
QUICK_CELLS = "device=cpu", "backend=hf", "checks=[logits]", f"sweep.seeds=[{','.join(map(str, range(10)))}]"


def make(folder, *words):
    command = ["make", "-f", ROOT / "Makefile", f"PYTHON={sys.executable}", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_wheels_for_another_python_are_refused_at_both_ends(tmp_path, write):
    kept = write("wheels/python.txt", "Python 3.0 on linux-x86_64\n")
    write("pyproject.toml", "")
    fetching, installing = make(tmp_path, "wheels", "WHEELS_FOR=3.1"), make(tmp_path, "test-gpu")
    assert fetching.returncode and f"is Python {RELEASE} on" in fetching.stdout
    assert installing.returncode and "wheels/ is for Python 3.0" in installing.stdout
    assert kept.exists() and not (tmp_path / ".venv-offline").exists()


def start(folder, *words):
    command = [sys.executable, "-m", "proofs.gpu", f"--folder={folder}", *words]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "outcome"), [(signal.SIGKILL, "unfinished"), (signal.SIGTERM, "interrupted")]
)
def test_a_part_that_is_cut_off_leaves_its_table(tmp_path, ending, outcome):
    report = tmp_path / "report.md"
    with start(tmp_path, "first", *QUICK_CELLS) as process:
        while not (report.exists() and "| pass " in report.read_text()):
            assert process.poll() is None, report.read_text()
            time.sleep(0.2)
        family = psutil.Process(process.pid).children()
        process.send_signal(ending)
    assert process.returncode
    assert f"## first: {outcome}" in report.read_text()
    assert ("| pass " if ending == signal.SIGKILL else "INTERRUPTED. ") in report.read_text()
    psutil.wait_procs(family, timeout=2)
    assert not [child for child in family if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_part_past_its_limit_fails_and_leaves_no_older_pass(tmp_path):
    (tmp_path / "first.md").write_text("## first: passed, 1 s\n")
    assert start(tmp_path, "first", "--limit=21", *QUICK_CELLS).wait() == 1
    assert "## first: ran out of time" in (tmp_path / "report.md").read_text()
    assert start(tmp_path, f"--started={time.time() - 480}", *QUICK_CELLS).wait() == 1
    assert (tmp_path / "report.md").read_text().count("no time was left for it") == 3
