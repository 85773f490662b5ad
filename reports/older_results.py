"""Fills in the typed fields of results that were stored without them, from the wording of that time."""

import re
import shlex

from runners.notes import NoteKind
from runners.result import CellResult, CheckResult

_NOT_TESTED = re.compile(
    r"depth= left|Only its text tower|judged by a fixed atol|not the whole product|floor of \w+ is unsteady"
)
_ASIDE = re.compile(
    r"(^|(?<=; ))[^;]* times the floor(; |$)|, rank \d+|; with the known fault avoided.*"
    r"|; [^;]* leaves it out$"
)


def upgraded(result: CellResult) -> CellResult:
    if result.note_kinds is not None:
        return result
    checks = tuple(map(_upgraded_check, result.checks))
    return result.but(note_kinds=tuple(map(_note_kind, result.notes)), checks=checks)


def arguments_of(result: CellResult) -> list[str]:
    """The arguments of `python -m matrix` that run the cell again."""
    return list(result.arguments) or shlex.split(result.rerun)[3:]


def _note_kind(note: str) -> NoteKind:
    if note.startswith("Not witnessed"):
        return NoteKind.NOT_WITNESSED
    return NoteKind.NOT_TESTED if _NOT_TESTED.search(note) else NoteKind.REMARK


def _upgraded_check(check: CheckResult) -> CheckResult:
    faults = (check.foreseen or check.reason).split("; also: ")
    return check.but(
        faults=tuple(faults) if len(faults) > 1 else (),
        asides=tuple(match[0] for match in _ASIDE.finditer(check.reason)),
    )
