"""A parent whose import initialises CUDA starts again without that module."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from runners.cell import Backend
from runners.jobs.specs import InspectJob
from runners.launch.launcher import Launcher
from runners.launch.site import Site

INITIALISES = """
import sys, types
sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
"""
# A backend class whose import waits at a gate, and notes which modules its process was forked with.
WAITS = """
import pathlib, sys, time
here = pathlib.Path(__file__).parent
(here / "loaded").write_text(" ".join(sorted({"before", "initialises", "after"} & set(sys.modules))))
while not (here / "gate").exists():
    time.sleep(0.02)
class Engine:
    def forward(self): ...
"""


@pytest.fixture
def site(write, tmp_path):
    for name, text in {"before": "", "initialises": INITIALISES, "after": "", "waits": WAITS}.items():
        write(f"{name}.py", text)
    return Site(backend=Backend(name="b", target="waits.Engine", env={"PYTHONPATH": str(tmp_path)}))


def test_running_jobs_go_on_and_later_ones_fork_without_the_module(site, tmp_path):
    spoilt = replace(site, preload=("before", "initialises", "after"))
    with Launcher() as launcher, ThreadPoolExecutor() as threads:

        def run(name, where):
            job = InspectJob(folder=tmp_path, backend=site.backend)
            launcher.run(job, tmp_path / f"{name}.json", where, [tmp_path / f"{name}.log"], 60)

        earlier = threads.submit(run, "earlier", site)
        while not (earlier.done() or (tmp_path / "loaded").exists()):
            time.sleep(0.02)
        launcher.warm_up(spoilt)
        deadline = time.monotonic() + 30
        while not launcher.cold_modules(spoilt) and time.monotonic() < deadline:
            time.sleep(0.02)
        (tmp_path / "gate").touch()
        earlier.result()
        run("later", spoilt)
        assert launcher.cold_modules(spoilt) == ["initialises"]
    assert (tmp_path / "loaded").read_text() == "after before"
