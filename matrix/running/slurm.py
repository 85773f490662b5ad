"""Asks Slurm's queue about the jobs of a multirun, which is named by its Hydra folder."""

import os
import shutil
import subprocess
import time
from pathlib import Path

_POLL_SECONDS = 2
_MAX_UNANSWERED = 30
_KILL_WAIT_SECONDS = 60  # twice Slurm's default time from SIGTERM to SIGKILL


def _submitted_from(folder: Path) -> set[str]:
    """The ids of the job arrays that submitit has sent to Slurm for this multirun."""
    return {script.parent.name.partition("_")[0] for script in folder.glob(".submitit/*/*_submission.sh")}


def wait_until_gone(folder: Path) -> None:
    """Waits until squeue no longer lists the jobs. submitit may give up on one that Slurm has requeued."""
    ids = _submitted_from(folder)
    num_unanswered = 0
    while ids and shutil.which("squeue") and num_unanswered < _MAX_UNANSWERED:
        listed = _ask("--me", "--format=%F")
        if listed is not None and not ids & set(listed):
            return
        # squeue can fail when the controller is busy, which does not mean that the jobs have ended.
        num_unanswered = num_unanswered + 1 if listed is None else 0
        time.sleep(_POLL_SECONDS)


def queued(folder: Path) -> list[str]:
    ids = _submitted_from(folder)
    return sorted(ids & set(_ask("--me", "--format=%F") or ())) if ids else []


def cancel(folder: Path) -> None:
    if waiting := queued(folder):
        subprocess.run(["scancel", *waiting], check=False)


def was_only_warned() -> bool:
    """After a signal: whether Slurm still counts this job as running, as in a preemption's grace time."""
    own = os.environ["SLURM_JOB_ID"]
    # One task of an array has the same id as the array, and for that id squeue lists every task. So the
    # listing includes each task's own id.
    listing = _ask(f"--jobs={own}", "--format=%A:%T")
    # squeue gave no answer, as inside a container. If Slurm is ending the job, it kills it during this wait,
    # so a job that survives was only warned.
    if listing is None:
        time.sleep(_KILL_WAIT_SECONDS)
        return True
    return f"{own}:RUNNING" in listing


def _ask(*options: str) -> list[str] | None:
    """The words that squeue prints, or None if it is missing or fails."""
    # SQUEUE_PARTITION and the like would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = "squeue", "--all", "--noheader", *options
    try:
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return None
