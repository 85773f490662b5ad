"""Runs the product as a user does. A run spends 15 s on imports, so tests share runs where they can."""

import csv
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import settings

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.probe import Prober
from matrix.planning.workload import plan_workload
from runners.execute.caching.cache import open_cache
from runners.launch.launcher import Launcher

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests" / "support"
PLANTED = SUPPORT / "conf"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    out: Path

    @property
    def rows(self):
        assert (self.out / "parity.csv").exists(), self.stderr
        with (self.out / "parity.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def select(self, **wanted):
        return [row for row in self.rows if all(row[key] == value for key, value in wanted.items())]

    def row(self, check, **wanted):
        (row,) = self.select(check=check, **wanted)
        return row

    def statuses(self, **wanted):
        rows = self.select(**wanted)
        assert len({row["cell"] for row in rows}) == 1, f"{wanted} is not one cell\n{self.stderr}"
        return {row["check"]: row["status"] for row in rows}

    def result(self, **wanted):
        (cell,) = {row["cell"] for row in self.select(**wanted)}
        return json.loads((self.out / "cells" / cell / "result.json").read_text())


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """A cache of the tests' own, with downloaded models left where they are."""
    with pytest.MonkeyPatch.context() as patch:
        shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(shared / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        yield


@pytest.fixture(scope="session")
def run_matrix(tmp_path_factory):
    def run(*arguments, out=None, cwd=ROOT, env=None, module="matrix"):
        out = out or tmp_path_factory.mktemp("out")
        where = {"matrix.merge": ["--out", str(out)], "matrix.shrink": []}.get(module, [f"out={out}"])
        done = subprocess.run(
            [sys.executable, "-m", module, *map(str, arguments), *where],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=1500,
        )
        return Run(done.returncode, done.stdout, done.stderr, out)

    return run


@pytest.fixture(scope="session")
def run_planted(run_matrix):
    """Runs the given cells, with the faulty backends of tests/support/conf at hand."""

    def run(cells, *arguments, **options):
        entries = ",".join("{" + cell.replace("=", ":").replace(" ", ",") + "}" for cell in cells)
        return run_matrix("--config-dir", PLANTED, f"sweep.include=[{entries}]", *arguments, **options)

    return run


@pytest.fixture(scope="session")
def backend_folder(tmp_path_factory):
    """Makes a config folder with these backend files."""

    def make(backends):
        folder = tmp_path_factory.mktemp("conf")
        (folder / "backend").mkdir()
        for name, fields in backends.items():
            (folder / "backend" / f"{name}.yaml").write_text(yaml.safe_dump(fields))
        return folder

    return make


@pytest.fixture(scope="session")
def wheel_index(tmp_path_factory):
    """Makes wheels of `knob` from each release's source, and returns the variables that find them."""

    def make(sources):
        folder = tmp_path_factory.mktemp("wheels")
        for release, source in sources.items():
            info = f"knob-{release}.dist-info"
            with zipfile.ZipFile(folder / f"knob-{release}-py3-none-any.whl", "w") as wheel:
                wheel.writestr("knob.py", source or "")
                # With no source, it does not install.
                head = "Metadata-Version: 2.1\n" + ("" if source else "Requires-Dist: absent-package\n")
                wheel.writestr(f"{info}/METADATA", f"{head}Name: knob\nVersion: {release}\n")
                wheel.writestr(
                    f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
                )
                wheel.writestr(f"{info}/RECORD", "")
        return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}

    return make


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("checkpoint")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def plan_cell():
    with Launcher() as launcher:

        def plan(*arguments):
            line = parse_command_line([*arguments, "dry_run=true"])
            requests = compose_requests(line)
            (task,) = plan_workload(
                requests, AxisResolver(Catalog(line.config_dirs)), Prober(launcher, open_cache(1)), False
            ).selected
            return task.cell

        yield plan
