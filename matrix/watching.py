"""`watch=true`: runs a command again after each saved edit, on the parents that are still warm."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from matrix.cli import execute
from matrix.config.command_line.argv import parse_command_line
from matrix.running.edits import OWN_CODE, Edits
from matrix.running.interrupts import INTERRUPTED, interruptible, shown_failure
from matrix.running.withdrawal import typed_out, withdraw_typed_out
from runners.errors import UsageError
from runners.launch.launcher import Launcher
from runners.provenance import watch
from runners.provenance.reads import Reads

_SWITCH = re.compile(r"\+*watch\s*=\s*(?i:true)")


def is_asked_for(arguments: Sequence[str]) -> bool:
    return any(map(_SWITCH.fullmatch, arguments))


def keep_running(typed: Sequence[str]) -> int:
    """Only Ctrl-C ends it."""
    arguments = [word for word in typed if not _SWITCH.fullmatch(word)]
    line = parse_command_line(arguments)
    if line.multirun:
        raise UsageError("watch=true runs on this machine. Leave out --multirun.")
    folders = [Path.cwd(), *(folder.absolute() for folder in line.config_dirs)]
    watch.start()  # the driver reads the config files, the data and a backend's spec itself
    edits = Edits()
    with interruptible(), ExitStack() as launchers:
        launcher = launchers.enter_context(Launcher())
        while True:
            consulted: list[Reads] = []
            launcher.renew(consulted.append)
            arguments = _run_once(arguments, launcher)
            edits.expect([watch.seen(), *consulted], typed_out(arguments), folders)
            changed = _next_edit(edits, arguments)
            if _reaches_driver(changed):
                while not _can_start():
                    _next_edit(edits, arguments)
                launchers.close()
                os.execv(sys.executable, [sys.executable, "-m", "matrix", *arguments, "watch=true"])
            watch.forget_files()
            if launcher.is_stopped:  # as fail_fast leaves it
                launchers.close()
                launcher = launchers.enter_context(Launcher())


def _next_edit(edits: Edits, arguments: Sequence[str]) -> list[str]:
    print("Watching for edits. Ctrl-C ends it.", file=sys.stderr, flush=True)
    changed = edits.wait()
    withdraw_typed_out(arguments)
    print(f"\nChanged: {', '.join(map(os.path.basename, changed[:5]))}", file=sys.stderr, flush=True)
    return changed


def _can_start() -> bool:
    """Whether our own code imports as it is now. If not, Python has said why."""
    return subprocess.call([sys.executable, "-c", f"import {__name__}"]) == 0


def _run_once(arguments: Sequence[str], launcher: Launcher) -> list[str]:
    """Shows any error, and goes on. Returns the arguments of the next run, which keeps what still holds."""
    outs, is_interrupted = [], False

    def command() -> int:
        nonlocal is_interrupted
        if outcome := execute(arguments, launcher):
            outs.append(outcome.out)
            is_interrupted = outcome.report.interrupted
        return 0

    if shown_failure(command) == INTERRUPTED or is_interrupted:
        raise KeyboardInterrupt
    if not outs:
        return list(arguments)
    kept = [word for word in arguments if word.lstrip("+").partition("=")[0] != "resume"]
    return [*kept, *([] if typed_out(kept) else [f"out={outs[0]}"]), "resume=true"]


def _reaches_driver(changed: Sequence[str]) -> bool:
    """Whether this process has imported one, or has taken a digest of it as our own code."""
    imported = {vars(module).get("__file__") for module in list(sys.modules.values()) if module}
    return any(file in imported or Path(file).is_relative_to(OWN_CODE) for file in changed)
