"""`python -m matrix.check [SETTINGS] -- COMMAND`: judges a launch command as it stands."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from matrix.config.files.paths import hide_working_folder
from matrix.running.withdrawal import withdraw_typed_out

if __name__ == "__main__":
    hide_working_folder()
    withdraw_typed_out(sys.argv[1 : [*sys.argv, "--"].index("--")])

from matrix.checking.command import read_command
from matrix.checking.files import SWEEP, Draft, needed_variables, require_unedited, write_files
from matrix.checking.surveyor import CannotCheck, Finding, Surveyor
from matrix.checking.trial import Trials
from matrix.cli import execute
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.config.settings import Settings
from matrix.running.interrupts import exit_code_of, interruptible
from matrix.running.out import new_folder
from matrix.running.ownership import require_ours
from reports import grid
from runners.errors import UsageError
from runners.launch.launcher import Launcher
from runners.privacy.redactor import redact_message

_HELP = """\
usage: python -m matrix.check [SETTINGS] -- COMMAND

Runs your launch command on a miniature of its model, and judges its first steps. Run it in the folder and the
environment that you train in. Nothing of yours is changed.

  python -m matrix.check -- torchrun --nproc-per-node 8 train.py --config sft.yaml
  python -m matrix.check depth=2 -- llamafactory-cli train sft.yaml

SETTINGS are those of `python -m matrix`, such as out=FOLDER, steps=5 or layout=dp2. With depth=N or
miniature=false it trains the real weights. docs/check.md says more."""
_FOUND_BY_THE_CHECK = ("sweep", "backend", "input", "model")
_LOG_LINES = 12


def main(arguments: Sequence[str], launcher: Launcher | None = None) -> int:
    end = [*arguments, "--"].index("--")
    typed = list(arguments[:end])
    if not arguments or {"-h", "--help"} & set(typed):
        print(_HELP)
        return 0 if arguments else 2
    if end == len(arguments):
        raise UsageError(
            "Put -- before your launch command, as in: python -m matrix.check -- python train.py"
        )
    settings, command = _read_settings(typed), read_command(arguments[end + 1 :])
    if out := settings.out and settings.out.expanduser():
        require_ours(out)
        require_unedited(out / "conf")
    is_real = bool(settings.depth) or "miniature=false" in map(str.lower, typed)
    with ExitStack() as own_launcher:
        launcher = launcher or own_launcher.enter_context(Launcher())
        try:
            with interruptible():
                finding = Surveyor(Trials(launcher, typed), _say).survey(Draft(command, is_real))
        except CannotCheck as failure:
            tail = [f"  | {line}" for line in failure.log_lines[-_LOG_LINES:]]
            _say("\n".join([*tail, f"NO VERDICT: {str(failure).rstrip('.')}."]))
            return 1
        out = out or new_folder()
        write_files(finding.draft, out / "conf")
        _say(_describe(finding))
        sweep = ["--config-dir", str(out / "conf"), f"+sweep={SWEEP}"]
        sweep += [word for word in typed if not word.startswith("out=")]
        outcome = execute([*sweep, f"out={out}"], launcher)
    _print_ending(finding, sweep, out / "conf")
    return outcome.report.exit_code if outcome else 0


def _read_settings(typed: Sequence[str]) -> Settings:
    for word in typed:
        key = word.lstrip("+").partition("=")[0].partition(".")[0]
        if word.startswith("-") or key in _FOUND_BY_THE_CHECK:
            raise UsageError(f"matrix.check takes no {key}. Give that to the sweep that it writes.")
    return compose_requests(parse_command_line(typed))[0].settings


def _describe(finding: Finding) -> str:
    draft = finding.draft
    model = "a model of its own"
    if draft.checkpoint:
        model = f"{'' if draft.has_real_weights else 'a miniature of '}{draft.checkpoint.source}"
    is_cut = finding.asked_ranks > draft.layout.num_ranks
    layout = draft.layout.name + (f", cut from {finding.asked_ranks} ranks" if is_cut else "")
    return f"It trains {model}, at {layout}, in {draft.dtypes[-1]}."


def _print_ending(finding: Finding, sweep: Sequence[str], conf: Path) -> None:
    lines = []
    if finding.why_no_fp32:
        lines.append(
            f"Not measured: fp32, which shows smaller faults, since {finding.why_no_fp32.rstrip('.')}."
        )
    variables = needed_variables(conf)
    needs = f", with {' and '.join(variables)} set" if variables else ""
    lines += [f"To repeat it, as in CI, keep {conf} and run this here{needs}:", f"  {grid.command(sweep)}"]
    print("\n".join(map(grid.printable, map(redact_message, lines))))


def _say(text: str) -> None:
    print("\n".join(map(grid.printable, redact_message(text).splitlines())), file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
