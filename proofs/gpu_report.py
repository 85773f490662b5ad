"""The report of `make test-gpu`. It is whole at every moment, since a borrowed machine may vanish."""

import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from matrix.running.out import read_plan, read_result
from reports.formats.markdown import table, text
from reports.grid import cell_name, cell_text
from runners.base.records import write_atomically
from runners.errors import UsageError
from runners.result import Status


class Section:
    """What one command has printed so far, which is also copied to the terminal."""

    def __init__(self, name: str, folder: Path, words: Sequence[str]) -> None:
        self.name, self.folder = name, folder
        self.log = folder / f"{name}.log"
        self._command = f"$ python -m {shlex.join(words)}"
        self._start, self._output = time.monotonic(), ""
        self.log.write_bytes(b"")
        print(f"== {name}\n{self._command}", flush=True)

    @staticmethod
    def path_of(folder: Path, name: str) -> Path:
        return folder / f"{name}.md"

    def update(self) -> bool:
        """Returns whether there was anything new."""
        if is_new := self._read_log():
            self._write("unfinished", has_own_table=False)
        return is_new

    def finish(self, outcome: str, has_own_table: bool = True) -> None:
        self._read_log()
        print(self._write(outcome, has_own_table), flush=True)

    def _read_log(self) -> bool:
        before, self._output = self._output, self.log.read_text(encoding="utf-8", errors="replace")
        print(self._output[len(before) :], end="", flush=True)
        return self._output != before

    def _write(self, outcome: str, has_own_table: bool) -> str:
        heading = f"## {self.name}: {outcome}, {time.monotonic() - self._start:.0f} s"
        blocks = [heading, f"````\n{self._command}\n{self._output}````"]
        if not has_own_table and (rows := _finished_cells(self.folder / self.name)):
            blocks.insert(1, table(rows, ["Cell", "Verdict", "First failure"]))
        write_atomically(self.path_of(self.folder, self.name), "\n\n".join(blocks) + "\n")
        return heading


def _finished_cells(out: Path) -> list[list[str]]:
    try:
        plan = read_plan(out)
    except UsageError:  # the command is still planning
        return []
    rows = []
    for result in (read_result(out, cell, plan.run_id) for cell in plan.cells):
        if result.status is Status.MISSING:
            continue
        failures = [
            " ".join(filter(None, [check.check, check.where and f"at {check.where}"])) + f": {check.reason}"
            for check in result.checks
            if check.status.fails_run()
        ]
        rows.append([text(words) for words in (cell_name(result), cell_text(result), "".join(failures[:1]))])
    return rows


def write_report(folder: Path, names: Sequence[str]) -> None:
    sections = []
    for name in names:
        path = Section.path_of(folder, name)
        sections.append(path.read_text(encoding="utf-8") if path.exists() else f"## {name}: not run\n")
    write_atomically(folder / "report.md", "\n".join(["# make test-gpu\n", *sections]))
