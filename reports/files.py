"""Writes the report files of a run."""

from pathlib import Path

from reports.report import Report
from runners.records import write_atomically


def write_reports(report: Report, out: Path) -> None:
    # Imported here: pandas takes longer to load than `--help` or a dry run takes in all.
    from reports.markdown import render_markdown
    from reports.table import render_csv

    write_atomically(out / "parity.csv", render_csv(report.results))
    write_atomically(out / "parity.md", render_markdown(report))
