"""Gives a cell the check `identical`, against the same cell on another backend."""

from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.check_specs import IDENTICAL


def with_twin(cell: Cell, twin: Cell) -> Cell:
    checks = (*cell.checks, IDENTICAL)
    if reason := _why_not(cell, twin):
        return cell.but(checks=checks, unsupported=cell.unsupported | {IDENTICAL: reason})
    return cell.but(checks=checks, twin=twin.but(checks=(*cell.runnable, IDENTICAL), unsupported={}))


def _why_not(cell: Cell, twin: Cell) -> str | None:
    if not cell.runnable:
        return next(iter(cell.unsupported.values()))
    if spec_of(cell.backend).runs_itself != spec_of(twin.backend).runs_itself:
        return "a script chooses its own tokens, so only another script can be identical to it"
    # Comparing only what both can run would pass a change in all the rest.
    for check in (check for check in cell.runnable if check in twin.unsupported):
        what = f"{check} is not" if twin.runnable else "the cell is not"
        return f"on {twin.backend.name}, {what} supported: {twin.unsupported[check]}"
    return None
