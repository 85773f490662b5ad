"""Fills in the typed fields of results that were stored without them, from the wording of that time."""

import re

from runners.notes import NoteKind
from runners.result import CellResult, CheckResult

_NOT_TESTED = re.compile(
    r"depth= left|Only its text tower|judged by a fixed atol|not the whole product|floor of \w+ is unsteady"
)


def upgraded(result: CellResult) -> CellResult:
    kinds = result.note_kinds or [NoteKind.REMARK] * len(result.notes)
    return result.but(
        note_kinds=tuple(
            _note_kind(note) if kind is NoteKind.REMARK else kind
            for note, kind in zip(result.notes, kinds, strict=True)
        ),
        checks=tuple(map(_with_faults, result.checks)),
    )


def _note_kind(note: str) -> NoteKind:
    if note.startswith("Not witnessed"):
        return NoteKind.NOT_WITNESSED
    return NoteKind.NOT_TESTED if _NOT_TESTED.search(note) else NoteKind.REMARK


def _with_faults(check: CheckResult) -> CheckResult:
    faults = (check.foreseen or check.reason).split("; also: ")
    return check.but(faults=tuple(faults)) if len(faults) > 1 else check
