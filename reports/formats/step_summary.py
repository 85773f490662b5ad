"""The Markdown report in a GitHub Actions job's summary."""

from pathlib import Path

from reports.formats.markdown import blocks
from reports.report import Report

MAX_BYTES = 1 << 20  # GitHub drops a larger summary whole
_CUT = b"\n\nCut short at GitHub's limit. parity.md has the rest.\n\n"


def append_step_summary(report: Report, path: Path) -> None:
    with path.open("ab") as file:
        room = MAX_BYTES - file.tell() - len(_CUT) - 2
        if room <= 0:
            return
        if file.tell():
            file.write(b"\n\n")
        for block in blocks(report):
            data = f"{block}\n\n".encode(errors="backslashreplace")
            if len(data) > room:
                file.write(data[:room].rpartition(b"\n")[0] + _CUT)
                return
            room -= file.write(data)
