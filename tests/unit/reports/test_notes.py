"""A note's kind decides where it is shown, and older results get their kinds from their wording."""

import pytest

from reports import glance
from reports.formats.html import render_html
from reports.formats.markdown import render_markdown
from reports.older_results import arguments_of, upgraded
from reports.report import Report
from runners.base.records import Record
from runners.notes import Note, NoteKind, not_tested, not_witnessed
from runners.result import Axes, CellResult, CheckResult, Status

AXES = Axes(model="m", dtype="fp32", layout="single", backend="hf", input="random")
TRAINED = [CheckResult(check=name, status=Status.PASS) for name in ("grads", "step")]


def result(**fields):
    return CellResult(**{"id": "m", "axes": AXES, "checks": TRAINED} | fields)


def test_a_kind_survives_json():
    class Message(Record):
        notes: tuple[Note, ...]

    notes = "a", not_tested("b"), not_witnessed("hf", "autocast", since="it is off")
    read = Message.model_validate_json(Message(notes=notes).model_dump_json())
    assert [(note, note.kind) for note in read.notes] == [
        ("a", NoteKind.REMARK),
        ("b", NoteKind.NOT_TESTED),
        ("Not witnessed on hf, since it is off: autocast.", NoteKind.NOT_WITNESSED),
    ]


def test_the_first_screen_goes_by_the_kind_of_a_note():
    report = Report("", [result(notes=["One.", "Two.", "Three."], note_kinds=list(NoteKind))])
    assert glance.gaps(report) == [
        "In 1 cell, a setting was not seen to take effect. The notes say which.",
        "Three.",
    ]
    assert "One. Two. Three." in render_html(report)


def test_the_command_for_fp32_is_made_from_the_arguments():
    in_bf16 = result(axes=AXES.but(dtype="bf16"), note_kinds=(), arguments=["model=my model", "dtype=bf16"])
    assert "Run: `python -m matrix 'model=my model' dtype=fp32`" in render_markdown(Report("", [in_bf16]))


@pytest.mark.parametrize(
    ("note", "kind"),
    [
        ("Not witnessed on hf: autocast, because it is off.", NoteKind.NOT_WITNESSED),
        ("Of the 28 blocks of m, depth= left 2.", NoteKind.NOT_TESTED),
        ("m is a multimodal model (gemma3). Only its text tower was tested.", NoteKind.NOT_TESTED),
        ("logits: judged by a fixed atol and rtol, not by the floor.", NoteKind.NOT_TESTED),
        ("9 cells cover 40 pairs of values, not the whole product.", NoteKind.NOT_TESTED),
        ("In m, the floor of grads is unsteady, so a small fault could hide there.", NoteKind.NOT_TESTED),
        ("No config is saved with iter_1, so its config was not verified.", NoteKind.REMARK),
    ],
)
def test_an_older_note_gets_the_kind_that_its_release_gave_it(note, kind):
    assert upgraded(result(notes=[note])).note_kinds == (kind,)


def test_an_older_check_gets_its_faults_and_asides():
    known = CheckResult(check="step", status=Status.XFAIL, foreseen="a; also: b", reason="a; also: b (c)")
    failed = CheckResult(check="grads", status=Status.FAIL, reason="its norm: 9 times the floor; not reduced")
    report = Report("", [result(checks=[known, failed])])
    assert list(report.reasons(Status.XFAIL)) == ["a", "b"]
    assert report.results[0].checks[1].symptom == "not reduced"


def test_an_older_result_gets_its_arguments():
    assert arguments_of(result(rerun="python -m matrix 'checks=[loss]' seed=1")) == [
        "checks=[loss]",
        "seed=1",
    ]


def test_the_wording_of_a_result_with_kinds_decides_nothing():
    report = Report("", [result(notes=["Not witnessed: depth= left 2."], note_kinds=[NoteKind.REMARK])])
    assert glance.gaps(report) == []


def test_failures_that_differ_only_in_asides_have_one_cause():
    crash = CheckResult(check="grads", status=Status.ERROR, reason="it crashed")
    checks = crash, crash.with_aside("; try this"), crash.but(reason="it crashed; try that")
    cells = [result(id=f"cell{n}", checks=[check], note_kinds=()) for n, check in enumerate(checks)]
    assert [len(cause.cells) for cause in Report("", cells).causes] == [2, 1]
