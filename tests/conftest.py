"""The fixtures that run the product. Importing the engines is slow, so the tests share warm parents."""

import os
import zipfile
from contextlib import closing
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
from tests.support.runs import WarmCommands, run_in_own_process

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests" / "support"
PLANTED = SUPPORT / "conf"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


# The files that take longest, so that no worker starts one when the others have nearly finished.
FIRST = ("test_calibration.py", "test_planted_faults.py", "test_multirun.py", "test_leaks.py")


def pytest_collection_modifyitems(items):
    def rank(item):
        if item.path.name in FIRST:
            return FIRST.index(item.path.name)
        return len(FIRST) + item.path.is_relative_to(ROOT / "tests" / "unit")

    items.sort(key=rank)


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """A cache of the tests' own, which all workers share. Downloaded models stay where they are."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    cache.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        users = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(users / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("HF_MODULES_CACHE", str(base / "modules"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        patch.delenv("PYTHONHASHSEED", raising=False)
        yield


@pytest.fixture(scope="session")
def warm_commands(own_environment):
    with closing(WarmCommands()) as commands:
        yield commands


@pytest.fixture(scope="session")
def run_matrix(tmp_path_factory, warm_commands):
    """Runs a command on the shared parents, unless it needs a process of its own.

    That costs about 20 s of imports. It is for `env`, `cwd`, Hydra's launchers, the network, and a run that
    ends early. A variable that only the driver reads can be set with `monkeypatch`.
    """

    def run(*arguments, out=None, cwd=None, env=None, module="matrix", own_process=False):
        out = out or tmp_path_factory.mktemp("out")
        where = {"matrix.merge": ["--out", str(out)], "matrix.shrink": []}.get(module, [f"out={out}"])
        words = [*map(str, arguments), *where]
        has_launcher = any(word.startswith("hydra/launcher=") for word in words)
        if own_process or cwd or env or has_launcher or module not in ("matrix", "matrix.merge"):
            return run_in_own_process(module, words, out, cwd or ROOT, env or {})
        return warm_commands.run(module, words, out)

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
def plan_cell(warm_commands):
    """Resolves a command line that names one cell."""

    def plan(*arguments):
        with warm_commands.launcher() as launcher:
            line = parse_command_line([*arguments, "dry_run=true"])
            axes = AxisResolver(Catalog(line.config_dirs))
            prober = Prober(launcher, open_cache(1, launcher.inventory))
            (task,) = plan_workload(compose_requests(line), axes, prober, False).selected
        return task.cell

    return plan
