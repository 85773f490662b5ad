"""Writes the report files of a run."""

import os
from pathlib import Path

from reports.formats.html import render_html
from reports.formats.junit import render_junit
from reports.formats.markdown import render_markdown
from reports.formats.step_summary import append_step_summary
from reports.formats.table import render_csv
from reports.report import Report
from runners.base.records import write_atomically


def write_reports(report: Report, out: Path) -> None:
    write_atomically(out / "parity.csv", render_csv(report.results))
    write_atomically(out / "parity.md", render_markdown(report))
    write_atomically(out / "junit.xml", render_junit(report))
    write_atomically(out / "parity.html", render_html(report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        append_step_summary(report, Path(summary))
