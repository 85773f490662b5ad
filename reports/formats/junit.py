"""`junit.xml`: a suite for each cell, and a case for each of its checks."""

import functools
import re
from collections import Counter
from xml.sax.saxutils import escape, quoteattr

from reports.grid import figures, status_and_place
from reports.report import Report
from runners.result import CellResult, CheckResult, Status

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_WITHOUT_VERDICT = (Status.ERROR, Status.TIMEOUT, Status.MISSING, Status.UNJUDGED)


def render_junit(report: Report) -> str:
    """Builds the XML from strings, since ElementTree is slow to write a large sweep."""
    suites = []
    totals: Counter[str | None] = Counter()
    for result in report.results:
        outcomes = [_outcome(report, result, check) for check in result.checks]
        cases = "".join([_case(report, result, *case) for case in zip(result.checks, outcomes, strict=True)])
        head = f'name={_quoted(result.id)} time="{result.seconds:.2f}" {_counts(Counter(outcomes))}'
        suites.append(f'<testsuite {head} skipped="{outcomes.count("skipped")}">{cases}</testsuite>\n')
        totals.update(outcomes)
    # Jenkins' schema allows no `skipped` on the root.
    head = f"name={_quoted(report.title or 'matrix')} {_counts(totals)}"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {head}>\n{"".join(suites)}</testsuites>\n'


def _outcome(report: Report, result: CellResult, check: CheckResult) -> str | None:
    if check.status is Status.PASS:
        return None
    if not report.fails_run(result, check):
        return "skipped"
    return "error" if check.status in _WITHOUT_VERDICT else "failure"


def _case(report: Report, result: CellResult, check: CheckResult, outcome: str | None) -> str:
    seconds = result.seconds / len(result.checks)
    head = f'testcase classname={_quoted(result.id)} name={_quoted(check.check)} time="{seconds:.2f}"'
    if not outcome:
        return f"<{head}/>"
    message = f"{status_and_place(check)}: {report.reason(result, check)}"
    lines = figures(check), f"Rerun: {result.rerun}", result.log_tail if outcome == "error" else ""
    text = "" if outcome == "skipped" else escape(_legal("\n".join(filter(None, lines))))
    return (
        f'<{head}><{outcome} type="{check.status}" message={_quoted(message)}>{text}</{outcome}></testcase>'
    )


def _counts(outcomes: Counter[str | None]) -> str:
    return f'tests="{outcomes.total()}" failures="{outcomes["failure"]}" errors="{outcomes["error"]}"'


@functools.lru_cache(1024)
def _quoted(text: str) -> str:
    return quoteattr(_legal(text))


def _legal(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", text)
