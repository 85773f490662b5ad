"""`python -m matrix.bisect`: finds the first release of a package whose verdict differs."""

import argparse
import sys
from collections.abc import Sequence

from matrix.config.files.paths import hide_working_folder
from matrix.running.interrupts import exit_code_of, interruptible

if __name__ == "__main__":
    hide_working_folder()

from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.hunting.releases import Bisection, Verdict, bisect, releases_between
from matrix.hunting.trials import Trials
from matrix.planning.rerun import as_typed
from matrix.running.out import new_folder
from reports.grid import cell_name, command, printable
from runners.errors import TooOld, UsageError
from runners.launch.launcher import Launcher
from runners.privacy.redactor import redact_message
from runners.privacy.secrets.declared import as_setting
from runners.result import CellResult, CheckResult, Status


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m matrix.bisect", description=__doc__.partition(": ")[2])
    parser.add_argument("package", help="as pip names it")
    parser.add_argument("releases", nargs=2, metavar="RELEASE", help="from before and from after the change")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="after --, as for python -m matrix")
    options = parser.parse_args(arguments)
    overrides = [word for word in options.overrides if word != "--"]
    with interruptible(), Launcher() as launcher:
        search = _Search(options.package, overrides, Trials(launcher))
        releases = releases_between(options.package, *options.releases)
        found = search.search(releases)
    if search.out:
        print(f"Results: {as_setting(str(search.out))}")
    if not found:
        print(f"No verdict: fewer than two of these releases of {options.package} would install and run.")
        return 2
    before, after = found.verdicts
    if before == after:
        outside = [*releases[: releases.index(found.before)], *releases[releases.index(found.after) + 1 :]]
        ends = f"{options.package} {found.before} and {found.after}"
        print(f"No change: {ends} have the same verdict.{_doubt(outside)}")
        return 1
    print(f"To see it: {command(map(as_setting, search.arguments(found.after)))}")
    changes = [f"{key} went from {was} to {after[key]}" for key, was in before.items() if was != after[key]]
    said = f"{options.package} {found.after} is the first release whose verdict differs"
    print(printable(f"{said}: {'; '.join(changes)}.{_doubt(found.passed_over)}"))
    return 0


class _Search:
    def __init__(self, package: str, overrides: list[str], trials: Trials) -> None:
        line = parse_command_line(overrides)
        self.settings = compose_requests(line)[0].settings
        if line.multirun or self.settings.dry_run or line.wants_help or line.wants_settings:
            raise UsageError(
                "bisect runs its cells here, so it takes no -m, dry_run, --help or --cfg after --."
            )
        if not self.settings.names_cells:
            raise UsageError("Name the cell after --, as in: -- model=qwen2 layout=pp2 backend=deepspeed")
        self.package = package
        self.overrides = overrides
        self.trials = trials
        self.out = self.settings.out.expanduser() if self.settings.out else None
        self._wanted: set[str] = set()  # the checks that some release has measured
        self._rows: dict[str, dict[str, CheckResult]] = {}
        self._said: dict[str, str] = {}

    def arguments(self, release: str) -> list[str]:
        pip = (*(self.settings.pip or ()), f"{self.package}=={release}")
        return [*self.overrides, f"pip={as_typed(pip)}", "known_faults=false"]

    def search(self, releases: Sequence[str]) -> Bisection | None:
        """Starts again whenever a release has a check that the earlier ones could not run."""
        while True:
            wanted = set(self._wanted)
            found = bisect(releases, self._verdict_of)
            if wanted == self._wanted:
                return found

    def _verdict_of(self, release: str) -> Verdict | None:
        try:
            rows = self._rows[release] = self._rows.get(release) or _rows(self._run(release))
        except TooOld as error:
            self._say(release, f"passed over: {redact_message(str(error))}")
            return None
        measured = {key: check.status for key, check in rows.items() if check.status.measured}
        # A check that no release supports is no obstacle.
        lacking = [
            check
            for key, check in rows.items()
            if key not in measured
            if key in self._wanted or check.status is not Status.UNSUPPORTED or not measured
        ]
        if lacking:
            self._say(release, f"passed over: {lacking[0].status}: {lacking[0].reason}")
            return None
        self._wanted |= measured.keys()
        failed = [key for key, status in measured.items() if status is not Status.PASS]
        self._say(release, f"fail in {', '.join(failed)}" if failed else "pass")
        return measured

    def _say(self, release: str, outcome: str) -> None:
        if self._said.get(release) != outcome:
            self._said[release] = outcome
            print(printable(f"{self.package} {release}: {outcome}"), flush=True)

    def _run(self, release: str) -> list[CellResult]:
        self.trials.launcher.close_engines()  # each release has a warm process of its own
        workload = self.trials.plan(self.arguments(release))
        self.out = self.out or new_folder()
        return self.trials.run(workload, self.out / release)


def _rows(results: Sequence[CellResult]) -> dict[str, CheckResult]:
    return {
        f"{check.check} of {cell_name(result)}" if len(results) > 1 else check.check: check
        for result in results
        for check in result.checks
    }


def _doubt(passed_over: Sequence[str]) -> str:
    return f" The change may lie in {', '.join(passed_over)}, which did not run." if passed_over else ""


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
