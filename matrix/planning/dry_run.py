"""Lists what a command would run."""

from collections import Counter

from matrix.planning.planner import Task
from matrix.planning.workload import Workload
from reports.grid import counted

_GPUS_ON_A_NODE = 8


def describe_workload(workload: Workload) -> str:
    tasks = workload.selected
    rows = [("model", "dtype", "layout", "backend", "input", "ranks", "checks"), *map(_row, tasks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, [*widths[:-1], 0])) for row in rows]
    notes = dict.fromkeys(note for task in tasks for note in task.notes)
    sizes = Counter(task.cell.layout.num_ranks for task in tasks if task.cell.runnable)
    summary = (
        f"{counted(len(tasks), 'cell')}: {sizes.total()} to run, {len(tasks) - sizes.total()} unsupported."
    )
    return "\n".join([*lines, "", *notes, *(_part(size, sizes[size]) for size in sorted(sizes)), summary])


def _row(task: Task) -> tuple[str, ...]:
    cell = task.cell
    reasons = "; ".join(dict.fromkeys(cell.unsupported.values()))
    checks = f"unsupported: {reasons}"
    if cell.runnable:
        checks = " ".join(cell.runnable) + (
            f" (not {' '.join(cell.unsupported)}: {reasons})" if reasons else ""
        )
    source = f"{cell.input.name} {cell.variant}".strip()
    return (
        cell.model.name,
        cell.dtype.name,
        cell.layout.name,
        cell.backend.name,
        source,
        str(cell.layout.num_ranks),
        checks,
    )


def _part(num_ranks: int, num_cells: int) -> str:
    nodes = -(-num_ranks // _GPUS_ON_A_NODE)
    needs = f"nodes={nodes} gpus_per_node={-(-num_ranks // nodes)}"
    cells = counted(num_cells, "cell")
    return f"min_ranks={num_ranks} max_ranks={num_ranks}: {cells}, for which a GPU job needs {needs}"
