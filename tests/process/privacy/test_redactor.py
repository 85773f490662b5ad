"""What is blanked, and what must stay readable. No engine runs here."""

import subprocess
import sys

import pytest

from runners.notes import NoteKind, not_tested
from runners.obstacles import Unjudged
from runners.privacy.private import delete_abandoned, keep, private_folder
from runners.privacy.published.results import shown_result
from runners.privacy.redactor import Redactor
from runners.privacy.secrets.declared import DeclaredValues, set_declared
from runners.result import Cause, CellResult, CheckResult, Status


@pytest.fixture(autouse=True)
def nothing_declared():
    set_declared(DeclaredValues())
    yield
    set_declared(DeclaredValues())


def test_a_private_folder_lasts_while_it_is_held_or_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # any run deletes abandoned folders
    killed = "with private_folder() as folder: print(folder, flush=True); import os; os.kill(os.getpid(), 9)"
    command = sys.executable, "-c", f"from runners.privacy.private import private_folder\n{killed}"
    abandoned = tmp_path / subprocess.run(command, capture_output=True, text=True).stdout.strip()
    assert abandoned.exists()
    assert abandoned.parent.stat().st_mode & 0o077 == 0
    with private_folder() as kept:
        keep(kept, tmp_path / "out")
    with private_folder() as held:
        delete_abandoned()
        assert [folder.exists() for folder in (abandoned, kept, held)] == [False, True, True]
    (tmp_path / "out").rename(tmp_path / "moved")
    delete_abandoned()
    assert [kept.exists(), held.exists()] == [False, False]


def test_a_note_and_a_reason_are_blanked_whatever_their_kind(plan_cell):
    secret, cell = "Zq7c1e0b9d44aa0193", plan_cell("backend=hf")
    check = CheckResult(check="logits", status=Status.UNJUDGED, cause=Cause.NO_FLOOR)
    result = CellResult(id=cell.id, axes=cell.axes, checks=()).but(
        checks=(check.but(reason=Unjudged(f"cannot read {secret}")),),
        notes=(not_tested(f"{secret} was left out."), f"{secret} was read."),
    )
    shown = shown_result(result, cell, Redactor({secret: "[redacted]"}))
    assert shown.checks == (check.but(reason="cannot read [redacted]"),)
    assert shown.notes == ("[redacted] was left out.", "[redacted] was read.")
    assert shown.note_kinds == (NoteKind.NOT_TESTED, NoteKind.REMARK)
