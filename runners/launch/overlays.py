"""Installs a backend's `pip` into a cached folder, which goes in front of its interpreter's packages."""

import fcntl
import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from packaging.requirements import Requirement

from runners.base.records import write_atomically
from runners.privacy.private import cache_home, keyed_digest
from runners.privacy.redactor import redact_message

PROGRAMS = "MATRIX_PIP_PROGRAMS"  # the variable that tells a job where the folder has its commands
_MANIFEST = "manifest.json"
_SOURCES = ("PIP_", "PYTHONPATH")  # the variables that can change what pip installs
_LONG_AGO = 315532800  # 1980
log = logging.getLogger("matrix")


class PipFailed(Exception):
    pass


def overlays_root() -> Path:
    return cache_home() / "matrix-pip"


def run_pip(python: Path, arguments: Sequence[str], env: Mapping[str, str]) -> str:
    done = subprocess.run(
        [str(python), "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        lines = [line.strip() for line in done.stderr.splitlines() if line.strip()] or ["pip gave no reason"]
        # A failed build ends with pip's advice, so its own exception says more.
        raised = [line for line in lines if re.match(r"\w*(Error|Exception)\b", line)]
        errors = [line for line in lines if line.lower().startswith("error")]
        raise PipFailed((raised or errors or lines)[-1].removeprefix("ERROR: ")[:300])
    return done.stdout


def overlay(
    python: Path,
    requirements: Sequence[str],
    installation: str,
    env: Mapping[str, str],
    holds: ExitStack | None = None,
) -> Path:
    """The folder that has these requirements, installed if need be. No run evicts it until `holds` closes.

    `installation` is a digest of what the interpreter has already.
    """
    sources = {name: value for name, value in {**os.environ, **env}.items() if name.startswith(_SOURCES)}
    folder = overlays_root() / keyed_digest(python, sorted(requirements), installation, sources, env)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as own, folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock((holds or own).enter_context(folder.with_suffix(".use").open("a+")), fcntl.LOCK_SH)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_whole(folder):
            log.warning("Installing %s into %s.", redact_message(", ".join(requirements)), folder)
            _install(python, requirements, env, folder)
        os.utime(folder)
    return folder


def _is_whole(folder: Path) -> bool:
    """Whether no file is gone or cut short. Python might else import another release in its place."""
    with suppress(OSError, ValueError):
        sizes = json.loads((folder / _MANIFEST).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _install(python: Path, requirements: Sequence[str], env: Mapping[str, str], folder: Path) -> None:
    # The pip of a run that was killed may still be writing, so each try has a draft of its own.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
        draft = Path(scratch, "packages")
        draft.mkdir()
        if needed := _lacking(python, requirements, env):
            run_pip(python, ["install", "--no-deps", "--no-compile", f"--target={draft}", *needed], env)
        files = [path for path in draft.rglob("*") if path.is_file()]
        for path in files:
            # `resume` distrusts a package that is newer than the run that used it.
            os.utime(path, (_LONG_AGO, _LONG_AGO))
        sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
        write_atomically(draft / _MANIFEST, json.dumps(sizes))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)


def _lacking(python: Path, requirements: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """What pip would add to the interpreter. `--target` alone would fetch every need again, torch too."""
    # What the interpreter has already is copied too, if a checkout on the search path could hide it.
    may_be_hidden = {**os.environ, **env}.get("PYTHONPATH")
    as_typed = [line for line in requirements if Requirement(line).url or may_be_hidden]
    report = run_pip(python, ["install", "--dry-run", "--quiet", "--report=-", *requirements], env)
    found = json.loads(report)["install"]
    by_name = [entry["metadata"] for entry in found if not (entry["is_direct"] and entry["requested"])]
    return [*as_typed, *(f"{package['name']}=={package['version']}" for package in by_name)]
