import pytest

from matrix.running.earlier_run import read_baseline
from reports.baseline import Baseline, Earlier
from reports.report import Report
from runners.errors import UsageError
from runners.result import Axes, CellResult, CheckResult

CSV = 'cell,check,status,ratio,reason\na,logits,pass,1.25,\na,grads,fail,80,"0.25 × expected, in 2"\n'
AXES = Axes(model="m", dtype="fp32", layout="single", backend="hf", input="random")


def report(before, now, old_ratio=1.0, new_ratio=1.0, **options):
    checks = (
        CheckResult(check="weights", status="pass"),
        CheckResult(check="logits", status=now, ratio=new_ratio),
    )
    rows = [("a", "logits", before, old_ratio), ("b", "logits", "pass", 1.0)]
    earlier = tuple(Earlier(**dict(zip(Earlier.model_fields, row, strict=True))) for row in rows)
    baseline = Baseline(name="old", rows=earlier, versions={"hf": {"torch": "2.12"}})
    result = CellResult(id="a", axes=AXES, checks=checks, versions={"torch": "2.13"})
    return Report("", [result], baseline=baseline, **options)


@pytest.mark.parametrize(
    ("before", "now", "heading", "code"),
    [
        ("pass", "fail", "Newly failing", 1),
        ("pass", "xfail", "Newly failing", 1),
        ("pass", "skip", "No longer measured", 1),
        ("pass", "unsupported", "No longer measured", 1),
        ("pass", "unjudged", "No longer measured", 1),
        ("fail", "unjudged", "No longer measured", 1),
        ("unjudged", "fail", "Newly failing", 1),
        ("unjudged", "pass", "Other", 0),
        ("fail", "pass", "Fixed", 0),
        ("xfail", "pass", "Fixed", 0),
        ("unsupported", "skip", "Other", 0),
    ],
)
def test_a_change_of_status(before, now, heading, code):
    found = report(before, now)
    assert list(found.comparison.changes) == [heading, "Added", "Gone"]
    assert found.exit_code == code
    assert found.comparison.versions == ["torch 2.12 → 2.13 (hf)"]


@pytest.mark.parametrize(
    ("old", "new", "is_listed"), [(1.0, 2.1, True), (1.0, 2.0, False), (0.1, 0.5, False)]
)
def test_a_ratio_that_more_than_doubles(old, new, is_listed):
    assert ("Ratio more than doubled" in report("pass", "pass", old, new).comparison.changes) == is_listed


def test_another_shards_cell_is_not_gone():
    assert "Gone" not in report("pass", "pass", planned_elsewhere=frozenset("b")).comparison.changes


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("cp1252"),
        CSV.replace(",", "\t").encode("utf-16"),
        "sep=;\r\n" + CSV.replace(",", ";").replace("1.25", "1,25").replace("\n", "\r\n") + ";;;;\r\n",
        "Last week,,,,\n\n"
        + CSV.replace("status", " Status").replace("pass", "PASS ").replace("80", "8.00E+01"),
    ],
)
def test_a_csv_as_a_spreadsheet_saves_it(write, content):
    rows = read_baseline(write("parity.csv", content)).rows
    assert [tuple(dict(row).values()) for row in rows] == [
        ("a", "logits", "pass", 1.25),
        ("a", "grads", "fail", 80),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,value\n", "not a parity.csv"),
        (CSV.replace("pass", "pas"), "line 2: Unknown status"),
        (CSV + "a,logits,fail,,\n", "line 4: a second, different status"),
        (CSV.replace("a,grads", ",grads"), "line 3: its cell"),
        (CSV.replace("1.25", "25-Jan"), "not a number"),
    ],
)
def test_an_ambiguous_csv_is_refused(write, content, message):
    with pytest.raises(UsageError, match=message):
        read_baseline(write("parity.csv", content))
