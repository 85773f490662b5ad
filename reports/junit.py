"""`junit.xml`: a suite for each cell, and a case for each of its checks."""

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, tostring

from reports.grid import figures
from reports.report import Report
from runners.result import CellResult, CheckResult, Status

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNTERS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    root = Element("testsuites", name=_legal(report.title or "matrix"))
    totals: Counter[str | None] = Counter()
    for result in report.results:
        suite = SubElement(root, "testsuite", name=result.id, time=f"{result.seconds:.2f}")
        outcomes = Counter(_add_case(suite, report, result, check) for check in result.checks)
        _set_counts(suite, outcomes)
        totals.update(outcomes)
    _set_counts(root, totals)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, report: Report, result: CellResult, check: CheckResult) -> str | None:
    seconds = f"{result.seconds / len(result.checks):.2f}"
    case = SubElement(suite, "testcase", classname=result.id, name=_legal(check.check), time=seconds)
    if check.status is Status.PASS:
        return None
    outcome = "skipped"
    if report.fails_run(result, check):
        outcome = "error" if check.status in (Status.ERROR, Status.TIMEOUT, Status.MISSING) else "failure"
    message = f"{check.status}{f' at {check.where}' if check.where else ''}: {report.reason(result, check)}"
    detail = SubElement(case, outcome, type=str(check.status), message=_legal(message))
    if outcome != "skipped":
        lines = figures(check), f"Rerun: {result.rerun}", result.log_tail if outcome == "error" else ""
        detail.text = _legal("\n".join(filter(None, lines)))
    return outcome


def _set_counts(element: Element, outcomes: Counter[str | None]) -> None:
    element.set("tests", str(outcomes.total()))
    for outcome, attribute in _COUNTERS.items():
        element.set(attribute, str(outcomes[outcome]))


def _legal(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", text)
