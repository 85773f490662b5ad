"""Writes the report files of a run."""

import os
from pathlib import Path

from reports.formats.html import render_html
from reports.formats.junit import render_junit
from reports.formats.markdown import blocks, render_markdown
from reports.formats.table import render_csv
from reports.report import Report
from runners.base.records import write_atomically

MAX_BYTES = 1 << 20  # GitHub drops a larger summary whole
_CUT = b"\n\nCut short at GitHub's limit. parity.md has the rest.\n\n"


def write_reports(report: Report, out: Path) -> None:
    write_atomically(out / "parity.csv", render_csv(report.results))
    write_atomically(out / "parity.md", render_markdown(report))
    write_atomically(out / "junit.xml", render_junit(report))
    write_atomically(out / "parity.html", render_html(report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        append_step_summary(report, Path(summary))


def append_step_summary(report: Report, path: Path) -> None:
    """Adds the Markdown report to the summary of a GitHub Actions job."""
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
