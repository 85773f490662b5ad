"""What a real job reads is noted, and only a change to that makes its work stale."""

import os
import shutil
import weakref

import pytest

from runners.cell import Backend
from runners.jobs.specs import InspectJob
from runners.launch.launcher import JobFailed, Launcher
from runners.launch.site import Site
from runners.provenance.inventory import Inventory
from runners.provenance.reads import collecting, joined

PLUGIN = """
import os, pathlib, subprocess, safetensors, helper, installed, package
here = pathlib.Path(__file__).parent
(here / "table.txt").read_text()
(here / "flag").exists()
os.listdir(here / "data")
subprocess.run(["cat", here / "argument.txt"], check=True)
safetensors.safe_open(here / "extra.safetensors", "np")
os.getenv("SCALE"), os.environ["SECRET"], "CI_FAULT" in os.environ
for name in ("optional", "package.optional"):
    try:
        __import__(name)
    except ImportError:
        pass
class Engine:
    def forward(self): ...
"""
FILES = {
    "plugin.py": PLUGIN,
    "copies.py": "import os\nos.environ.copy()\nclass Engine:\n    def forward(self): ...",
    "dies.py": "import os\nos._exit(1)",
    "helper.py": "",
    "package/__init__.py": "",
    "table.txt": "1",
    "argument.txt": "1",
    "data/first": "",
    "extra.safetensors": "\2\0\0\0\0\0\0\0{}",
    "site-packages/installed/__init__.py": "import os\n[name for name in os.environ]",
    "site-packages/installed/table.txt": "1",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The plugins' folder, a copy to restore it from, and what importing each plugin reads."""
    folder, jobs = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("jobs")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    env = {"PYTHONPATH": f"{folder}{os.pathsep}{folder / 'site-packages'}", "SECRET": "hunter2"}
    reads = {}
    with Launcher() as launcher:
        for module in ("plugin", "copies", "dies"):
            backend = Backend(name="b", target=f"{module}.Engine", env=env)
            job, spec = InspectJob(folder=jobs, backend=backend), jobs / f"{module}.json"
            with collecting() as parts:
                try:
                    launcher.run(job, spec, Site(backend=backend), [jobs / "log"], 60)
                except JobFailed:
                    assert module == "dies", (jobs / "log").read_text()
            reads[module] = joined(parts)
    return folder, shutil.copytree(folder, jobs / "copy"), reads


@pytest.fixture
def reads(project):
    return project[2]


@pytest.fixture
def folder(project):
    folder, copy, _ = project
    yield folder
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


@pytest.mark.parametrize(
    ("file", "matters"),
    [
        ("helper.py", True),
        ("table.txt", True),
        ("flag", True),
        ("data/second", True),
        ("argument.txt", True),
        ("extra.safetensors", True),
        ("optional.py", True),
        ("package/optional.py", True),
        ("site-packages/installed/table.txt", True),
        ("site-packages/optional.py", True),
        ("unused.py", False),
        ("notes.txt", False),
        ("package/unused.py", False),
    ],
)
def test_a_new_or_edited_file(folder, reads, file, matters):
    earlier = Inventory().record(reads["plugin"])
    assert Inventory().is_unchanged(earlier)
    (folder / file).write_text("2")
    assert Inventory().is_unchanged(earlier) != matters


def test_a_file_that_is_written_again_as_it_was_is_unchanged(folder, reads):
    earlier = Inventory().record(reads["plugin"])
    (folder / "table.txt").write_text("1")
    assert Inventory().is_unchanged(earlier)


@pytest.mark.parametrize(
    ("module", "name", "matters"),
    [
        ("plugin", "SCALE", True),
        ("plugin", "CI_FAULT", True),
        ("plugin", "MKL_CBWR", True),  # only native code reads it
        ("plugin", "INSTALLED_MODE", True),
        ("plugin", "UNRELATED", False),
        ("plugin", "SLURM_JOB_ID", False),
        ("copies", "UNRELATED", True),
        ("copies", "SLURM_JOB_ID", False),
    ],
)
def test_a_new_variable(reads, monkeypatch, module, name, matters):
    earlier = Inventory().record(reads[module])
    monkeypatch.setenv(name, "2")
    assert Inventory().is_unchanged(earlier) != matters


def test_no_value_of_a_variable_is_stored(reads, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    stored = Inventory().record(reads["plugin"]).model_dump_json()
    assert "SECRET" in stored
    assert "hunter2" not in stored


def test_an_inventory_hands_reads_on_and_keeps_none(reads):
    handed_on = []
    inventory = Inventory(lambda given: handed_on.append(weakref.ref(given)))
    recorded = inventory.record(reads["plugin"])
    assert [held() for held in handed_on] == [recorded.reads]
    del recorded
    assert [held() for held in handed_on] == [None]


def test_a_job_that_died_is_never_unchanged(reads):
    assert not Inventory().is_unchanged(Inventory().record(reads["dies"]))


def test_a_new_release_of_any_package_is_another_installation(write, tmp_path):
    site = Site(backend=Backend(name="b", target="t.Engine", env={"PYTHONPATH": str(tmp_path)}))

    def installation(version):
        write("other.dist-info/METADATA", f"Name: other\nVersion: {version}\n")
        with Launcher() as launcher:
            return launcher.installation(site)

    assert installation(1) == installation(1) != installation(2)
