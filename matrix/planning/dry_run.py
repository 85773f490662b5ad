"""Lists what a command would run."""

import math
from collections import Counter

from tabulate import tabulate

from matrix.planning.planner import Task
from matrix.planning.workload import Workload
from reports.grid import counted
from runners.cell import Cell
from runners.obstacles import way_out
from runners.privacy.secrets.declared import as_setting

_GPUS_ON_A_NODE = 8


def describe_workload(workload: Workload) -> str:
    tasks = workload.selected
    rows = [("model", "dtype", "layout", "backend", "input", "ranks", "checks"), *map(_row, tasks)]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    notes = dict.fromkeys(note for task in tasks for note in task.notes)
    sizes = Counter(task.cell.layout.num_ranks for task in tasks if task.cell.runnable)
    summary = _summary([task.cell for task in tasks])
    return "\n".join([table, "", *notes, *(_part(size, sizes[size]) for size in sorted(sizes)), summary])


def _summary(cells: list[Cell]) -> str:
    num_to_run = sum(bool(cell.runnable) for cell in cells)
    num_unsupported = sum(not (cell.runnable or cell.unjudged) for cell in cells)
    summary = f"{counted(len(cells), 'cell')}: {num_to_run} to run, {num_unsupported} unsupported."
    if num_unjudged := sum(bool(cell.unjudged) for cell in cells):
        summary += f" The run would fail, with unjudged checks in {counted(num_unjudged, 'cell')}."
    return summary


def _checks(cell: Cell) -> str:
    unsupported = "; ".join(dict.fromkeys(cell.unsupported.values()))
    reasons = [
        why.rstrip(".") + way_out(check, cell.runnable, cell.axes) for check, why in cell.unjudged.items()
    ]
    unjudged = "; ".join(dict.fromkeys(reasons))
    if not cell.runnable:
        return f"unjudged: {unjudged}" if unjudged else f"unsupported: {unsupported}"
    words = list(cell.runnable)
    if unsupported:
        words.append(f"(not {' '.join(cell.unsupported)}: {unsupported})")
    if unjudged:
        words.append(f"(unjudged {' '.join(cell.unjudged)}: {unjudged})")
    return " ".join(words)


def _row(task: Task) -> tuple[str, ...]:
    cell = task.cell
    source = f"{cell.input.name} {cell.variant}".strip()
    names = cell.model.name, cell.dtype.name, cell.layout.name, cell.backend.name, source
    return *map(as_setting, names), str(cell.layout.num_ranks), _checks(cell)


def _part(num_ranks: int, num_cells: int) -> str:
    nodes = math.ceil(num_ranks / _GPUS_ON_A_NODE)
    needs = f"nodes={nodes} gpus_per_node={math.ceil(num_ranks / nodes)}"
    cells = counted(num_cells, "cell")
    return f"min_ranks={num_ranks} max_ranks={num_ranks}: {cells}, for which a GPU job needs {needs}"
