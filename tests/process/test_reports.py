"""One planted fault, in every report; and names and reasons that try to be more than text."""

import csv
import io
import os
import shutil
from dataclasses import replace
from unittest import mock
from xml.etree import ElementTree

import pytest
from junitparser import JUnitXml
from playwright.sync_api import sync_playwright

from reports.formats.files import MAX_BYTES, append_step_summary, write_reports
from reports.report import Report
from runners.cell import cell_id
from runners.result import Axes, CellResult, CheckResult, Status

HOSTILE = "=1+1 <img src=x onerror=alert(1)></script> | [a](b) `x` ]]> \x1b[31m ../../up"


@pytest.fixture(scope="module")
def run(run_matrix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (backend := folder / "backend" / "ours.yaml").parent.mkdir()
    arguments = "--config-dir", folder, "--config-dir", "tests/support/conf", "checks=[weights,layers]"
    cells = "sweep.include=[{backend:[hf,ours]},{backend:hf,layout:pp2}]"
    backend.write_text("extends: hf")
    earlier = run_matrix(*arguments, cells)
    backend.write_text("extends: nudged")
    with mock.patch.dict(os.environ, GITHUB_STEP_SUMMARY=str(folder / "out" / "summary.md")):
        return run_matrix(*arguments, cells, f"baseline={earlier.out}", out=folder / "out")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    page, surprises = browser.new_page(), []
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("console", lambda message: surprises.append(message.text))
    page.on("request", lambda request: request.url.endswith("parity.html") or surprises.append(request.url))

    def open_report(out):
        page.goto((out / "parity.html").as_uri())
        return page

    yield open_report
    assert surprises == []


def made_up(name, status=Status.FAIL):
    axes = Axes(model=name, dtype="fp32", layout="single", backend=name, input="random")
    check = CheckResult(check="logits", status=status, where=name, reason=name)
    return CellResult(id=cell_id(axes), axes=axes, checks=(check,), rerun=name, log_tail=name, notes=(name,))


def test_junit_has_a_case_for_each_cell_and_check(run):
    xml = JUnitXml.fromfile(str(run.out / "junit.xml"))
    stated = xml.tests, xml.failures, xml.errors, sum(suite.skipped for suite in xml)
    root = ElementTree.parse(run.out / "junit.xml").getroot()
    assert root.attrib.keys() <= {"name", "time", "tests", "failures", "errors"}  # as in Jenkins' schema
    xml.update_statistics()
    assert stated == (xml.tests, xml.failures, xml.errors, xml.skipped) == (6, 1, 0, 2)
    (failure,) = [case for suite in xml for case in suite if case.is_failure]
    assert (failure.classname, failure.name) == ("qwen2-fp32-single-ours-random", "layers")


def test_the_step_summary_leads_with_the_fault(run):
    blocks = (run.out / "summary.md").read_text().split("\n\n")
    assert blocks[0] == "# Parity: FAIL"
    assert blocks[2].startswith("**Can I train on this?** Not on some cells, and for the rest")
    assert blocks[5:7] == ["## Failures", "### qwen2 fp32 single ours random"]
    assert blocks[7].startswith("- **layers** fail at `model.layers.2.mlp`")


def test_the_baseline_section_has_exactly_that_change(run):
    section = (run.out / "parity.md").read_text().partition("## Against")[2].partition("\n## ")[0]
    assert section.strip().split("\n\n")[1:] == [
        "**Newly failing**",
        "- `qwen2-fp32-single-ours-random` layers: pass → fail at model.layers.2.mlp",
        "**Versions**",
        "- No version changed.",
    ]


def test_the_page_plots_the_layer_and_filters(run, open_page):
    page = open_page(run.out)
    page.get_by_role("button", name="✓ pass").click()
    assert page.locator(".culprit").count() == 0
    page.get_by_role("button", name="✗ FAIL layers").click()
    assert page.locator("text.named").text_content() == "first wrong: model.layers.2.mlp"
    heights = [float(dot.get_attribute("cy")) for dot in page.locator("svg circle:not(.culprit)").all()]
    assert min(heights[:6]) - heights[6] > 80  # the jump is what the eye finds
    assert "backend=ours" in page.locator("#cell pre").first.text_content()
    page.select_option("[name=status]", "fail")
    assert page.get_by_role("button").count() == 1
    page.select_option("[name=backend]", "hf")
    assert page.locator("#shown").text_content() == "0 of 3 cells."


def test_the_page_shows_what_changed_since_the_baseline(run, open_page):
    page = open_page(run.out)
    assert page.locator("button.changed").all_text_contents() == ["✗ FAIL layers▼ newly failing"]
    assert page.locator("#baseline").bounding_box()["y"] < page.locator("#grids").bounding_box()["y"]
    page.get_by_role("button", name="✓ pass").click()
    page.select_option("[name=change]", "any")
    assert page.locator("#shown").text_content() == "1 of 3 cells."
    page.locator("#baseline a").click()
    was, now = page.locator("#cell tr", has_text="layers").locator("td").all_text_contents()[1:3]
    assert (was[:11], now) == ("pass, ratio", "fail")


def test_a_cause_on_the_page_leads_to_its_cells(tmp_path, open_page):
    failing = [made_up(name).but(checks=made_up("norm").checks) for name in "ab"]
    write_reports(Report("", [made_up("c"), *failing, made_up("d", Status.PASS)]), tmp_path)
    page = open_page(tmp_path)
    page.locator("#causes a").first.click()
    assert page.locator("#shown").text_content() == "2 of 4 cells."
    assert page.locator("#cell pre").first.text_content() == "a"


def test_no_control_byte_reaches_a_file(tmp_path):
    write_reports(Report("", [made_up("\r=a\x00\x07\x1b]0;x\x9b\nb\u202e")]), tmp_path)
    (row,) = csv.DictReader(io.StringIO((tmp_path / "parity.csv").read_text()))
    assert row["model"] == row["where"] == row["reason"] == "' =a???]0;x? b?"
    for name in ("parity.csv", "parity.md"):
        assert (tmp_path / name).read_bytes().decode().replace("\n", "").isprintable()


def test_hostile_text_stays_text(tmp_path, open_page):
    result = made_up(HOSTILE)
    assert os.path.basename(result.id) == result.id
    write_reports(Report(HOSTILE, [result]), tmp_path)
    (row,) = csv.DictReader(io.StringIO((tmp_path / "parity.csv").read_text()))
    assert row["model"] == row["reason"] == "'" + HOSTILE.replace("\x1b[31m", "")
    (case,) = next(iter(JUnitXml.fromfile(str(tmp_path / "junit.xml"))))
    assert "<img src=x" in case.result[0].message
    markdown = (tmp_path / "parity.md").read_text()
    assert r"\<img src=x onerror=alert(1)\>\</script\> \| \[a\](b)" in markdown
    assert "\x1b" not in markdown
    page = open_page(tmp_path)
    assert page.locator("img").count() == 0
    assert page.locator("#cell pre").first.text_content() == HOSTILE


def test_the_step_summary_keeps_within_the_limit_with_failures_first(tmp_path):
    report = Report("", [made_up(f"{number}{'é' * 200}", Status.PASS) for number in range(2000)])
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier step's text")
    append_step_summary(replace(report, results=[*report.results, made_up("culprit")]), summary)
    assert 0.9 * MAX_BYTES < summary.stat().st_size <= MAX_BYTES
    assert "### culprit" in summary.read_text()[:2000]
    assert "Cut short" in summary.read_text()[-100:]
