"""Each barrier alone, and all together, in a real process."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from runners.confinement import landlock
from tests.conftest import ROOT, SUPPORT

SEEN = "write append truncate rename replace rmtree make chmod linked relative weights".split()  # noqa: SIM905
NATIVE = ["rm", "mv", "redirect", "native", "thread"]
ONLY_BY_MOUNTS = ["native_chmod", "native_weights"]
NEEDED = "scratch existing_folder absent_file mktemp socket shared_memory publish opened".split()  # noqa: SIM905
WITH_MOUNTS = ["landlock+namespaces", "namespaces", "namespaces+unprivileged"]
CONFINING = [*WITH_MOUNTS, "landlock", "landlock+threads"]
WEAK = ["neither", "landlock+first"]


@functools.cache
def has_namespaces():
    return subprocess.run("unshare -Urm mount --bind /tmp /tmp", shell=True).returncode == 0


@pytest.fixture(scope="module")
def confined(tmp_path_factory):
    @functools.cache
    def run(kernel):
        needed = landlock.WITH_EVERY_THREAD if "threads" in kernel else landlock.WITH_TRUNCATE
        if "landlock" in kernel and landlock.version() < needed:
            pytest.skip("this kernel's Landlock is too old")
        if "namespaces" in kernel and not has_namespaces():
            pytest.skip("this machine gives no user namespaces")
        home = tmp_path_factory.mktemp("matrix confined")
        names = [*SEEN, *NATIVE, *ONLY_BY_MOUNTS, "hard_link", "tree/inner/file"]
        files = [*(home / "real" / name for name in names), home / "cache/huggingface/hub/weights"]
        for file in [*files, home / "job/spec"]:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("old")
        with tempfile.TemporaryDirectory() as temporary:
            env = {
                "PYTHONPATH": ROOT,
                "XDG_CACHE_HOME": home / "cache",
                "HF_HOME": home / "cache/huggingface",
                "MATRIX_TEMPORARY": temporary,
                "MATRIX_WRITABLE": home / "opened",
            }
            command = [sys.executable, SUPPORT / "confined.py", kernel, home]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        changed = {file.name for file in files if not (file.exists() and is_as_made(file))}
        return SimpleNamespace(home=home, changed=changed, **json.loads(done.stdout))

    return run


def is_as_made(file):
    return file.stat().st_mode & 0o777 and file.read_text() == "old"


@pytest.mark.parametrize("kernel", [*CONFINING, *WEAK])
def test_what_python_does_is_refused_by_its_path(confined, kernel):
    run = confined(kernel)
    for name in SEEN:
        if name == "linked":  # a link in its own folder becomes a copy, and `changed` shows that
            assert run.messages[name] is None, name
        else:
            assert f"tried to change {run.home}/" in run.messages[name], name
    assert run.messages["hard_link"]
    assert run.changed <= {*NATIVE, "native_chmod", "weights"}
    assert not (run.home / "real/new").exists()


@pytest.mark.parametrize("kernel", CONFINING)
def test_native_code_and_other_programs_are_refused(confined, kernel):
    run = confined(kernel)
    for name in NATIVE:
        assert "may write only in its own folders" in run.messages[name], name
    assert run.changed == (set() if kernel in WITH_MOUNTS else {"native_chmod", "weights"})
    assert not any("cannot confine" in note for note in run.notes)


@pytest.mark.parametrize("kernel", WEAK)
def test_a_kernel_that_lets_them_through_is_reported(confined, kernel):
    run = confined(kernel)
    assert "native" in run.changed
    assert any("This kernel cannot confine ours" in note for note in run.notes)


@pytest.mark.parametrize("kernel", [*CONFINING, *WEAK])
def test_what_a_script_needs_still_works(confined, kernel):
    run = confined(kernel)
    assert {name: run.messages[name] for name in NEEDED} == dict.fromkeys(NEEDED)
    assert (run.home / "opened/file").read_text() == "new"


@pytest.mark.parametrize("kernel", WITH_MOUNTS)
def test_new_entries_in_tmp_and_in_the_cache_folder_are_the_scripts_own(confined, kernel):
    run = confined(kernel)
    assert (run.messages["new_in_tmp"], run.messages["new_cache"]) == (None, None)
    assert not Path("/tmp", run.home.name).exists()
    assert not (run.home / "cache/library").exists()
