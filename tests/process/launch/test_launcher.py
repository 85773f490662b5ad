"""A crash, a kill or a hang costs that cell alone, and leaves no process."""

import re

import psutil
import pytest

TOKEN = "hf_planted_secret_value"


@pytest.fixture(scope="module")
def run(run_planted):
    cells = ["backend=[hf,crashes,killed,hangs,quits,uncalled,greedy,fills_disk] layout=dp2"]
    return run_planted(cells, "checks=[logits]", "timeout=20", env={"HF_TOKEN": TOKEN})


def logs(run, backend):
    folder = run.out / "cells" / run.row("logits", backend=backend)["cell"]
    return [(folder / f"rank{rank}.log").read_text() for rank in (0, 1)]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_healthy_cell_passes(run):
    assert run.code == 1
    assert run.statuses(backend="hf") == {"logits": "pass"}


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("crashes", "rank 1: ValueError: planted crash"),
        ("killed", "rank 1: killed by SIGKILL"),
        ("quits", "ended without finishing"),
        ("greedy", "out of memory"),
        ("fills_disk", "the disk is full"),
        ("uncalled", "planted.never_called was never called"),
    ],
)
def test_the_error_names_its_cause_and_not_the_peers_broken_pipe(run, backend, reason):
    row = run.row("logits", backend=backend)
    assert row["status"] == "error"
    assert reason in row["reason"]


def test_a_hang_gives_every_ranks_stack(run):
    assert run.statuses(backend="hangs") == {"logits": "timeout"}
    waiting, sleeping = logs(run, "hangs")
    assert "most recent call first" in waiting
    assert "in hang_on_one_rank" in sleeping


def test_no_process_stays(run):
    pids = re.findall(
        r"^(?:pid|child) (\d+)", "".join(logs(run, "hangs") + logs(run, "killed")), re.MULTILINE
    )
    assert len(pids) == 3
    assert not [pid for pid in pids if is_running(int(pid))]


def test_a_token_reaches_no_report(run):
    assert "[redacted]" in logs(run, "crashes")[1]
    reports = [*run.out.glob("*.*"), *run.out.glob("cells/*/*.*")]
    assert not [path for path in reports if TOKEN in path.read_text()]
    assert TOKEN not in run.stdout + run.stderr
