"""Prepares the shell of a job script, so that its Python programs are followed and its chores do no harm."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from runners.backends.script.hosting.view import View
from runners.declared.commands import CLUSTER_LAUNCHERS

SITE = Path(__file__).with_name("site")
_PYTHON_PROGRAMS = (
    *("python", "python3", f"python3.{sys.version_info.minor}", "torchrun", "accelerate", "deepspeed"),
    *("axolotl", "litgpt", "llamafactory-cli", "swift", "trl"),
)
# A job script may set a PYTHONPATH of its own, for one program or for all.
_QUOTED = shlex.quote(str(SITE))
_RESTORE = (
    f'case "${{PYTHONPATH:-}}" in *{_QUOTED}*) ;; '
    f'*) export PYTHONPATH={_QUOTED}"${{PYTHONPATH:+:$PYTHONPATH}}" ;; esac'
)
# The body of each program's stand-in. `$real` is the program itself.
_STAND_INS = {
    **dict.fromkeys(_PYTHON_PROGRAMS, f'{_RESTORE}; exec "$real" "$@"'),
    **dict.fromkeys(
        ("hf", "huggingface-cli"), f'[ "$1" = download ] || exit 0; {_RESTORE}; exec "$real" "$@"'
    ),
    "mkdir": '"$real" "$@" || true',  # the program gets an output folder in place of one that cannot be made
    # With these a job script would end a real run, or log in to a tracker.
    **dict.fromkeys(("pkill", "killall", "scancel", "wandb"), "exit 0"),
    **dict.fromkeys(CLUSTER_LAUNCHERS, 'echo "matrix starts the ranks, so leave out ${0##*/}" >&2; exit 1'),
}


def prepare_shell(folder: Path, view: View) -> None:
    folder.mkdir(exist_ok=True)
    for name, body in _STAND_INS.items():
        if (real := shutil.which(name)) or "$real" not in body:
            (folder / name).write_text(f"#!/bin/sh\nreal={shlex.quote(real or '')}\n{body}\n")
            (folder / name).chmod(0o755)
    (folder / "bash_env").write_text(_bash_start(view))
    os.environ.update(
        PATH=os.pathsep.join([str(folder), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        BASH_ENV=str(folder / "bash_env"),
    )


def _bash_start(view: View) -> str:
    """Also holds where the script activates an environment, whose programs then come before the stand-ins."""
    ours, theirs = (shlex.quote(str(folder)) for folder in (view.scratch, view.original(view.scratch)))
    earlier = os.environ.get("BASH_ENV")
    return f"""\
{f". {shlex.quote(earlier)}" if earlier else ""}
trap {shlex.quote(_RESTORE)} DEBUG
set -o functrace
cd() {{
  builtin cd "$@" || return
  case "$PWD/" in {ours}/*) ;; {theirs}/*) builtin cd {ours}"${{PWD#{theirs}}}" 2>/dev/null || true ;; esac
}}
"""
