"""Gives a cell the check `identical`, against the same cell on another backend."""

from runners.backends.spec import spec_of
from runners.cell import Cell
from runners.declared.check_specs import IDENTICAL
from runners.obstacles import Unjudged, reworded


def with_twin(cell: Cell, twin: Cell) -> Cell:
    checks = (*cell.checks, IDENTICAL)
    if reason := _obstacle(cell, twin):
        return cell.but(checks=checks).with_obstacles({IDENTICAL: reason})
    twin = twin.but(checks=(*cell.runnable, IDENTICAL), unsupported={}, unjudged={})
    return cell.but(checks=checks, twin=twin)


def _obstacle(cell: Cell, twin: Cell) -> str | None:
    if not cell.runnable:
        return next(iter(cell.obstacles.values()))
    if spec_of(cell.backend).runs_itself != spec_of(twin.backend).runs_itself:
        return Unjudged("a script chooses its own tokens, so only another script can be identical to it")
    # Comparing only what both can run would pass a change in all the rest.
    lacking = [check for check in cell.runnable if check in twin.obstacles]
    if not lacking:
        return None
    name, reason = twin.backend.name, twin.obstacles[lacking[0]]
    if twin.runnable:
        return Unjudged(f"{name} cannot run {lacking[0]}, so name only checks that both run: {reason}")
    return reworded(reason, f"on {name}, the cell is not supported: {reason}")
