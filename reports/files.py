"""Writes the report files of a run."""

import os
from pathlib import Path

from reports.html import render_html
from reports.junit import render_junit
from reports.markdown import render_markdown
from reports.report import Report
from reports.step_summary import append_step_summary
from reports.table import render_csv
from runners.records import write_atomically


def write_reports(report: Report, out: Path) -> None:
    write_atomically(out / "parity.csv", render_csv(report.results))
    write_atomically(out / "parity.md", render_markdown(report))
    write_atomically(out / "junit.xml", render_junit(report))
    write_atomically(out / "parity.html", render_html(report))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        append_step_summary(report, Path(summary))
