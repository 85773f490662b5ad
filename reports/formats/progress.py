"""Live progress, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from reports.formats.terminal import plain, styled
from reports.grid import cell_name
from runners.result import CellResult


@contextmanager
def live_progress(num_cells: int) -> Iterator[Callable[[CellResult], None]]:
    console = Console(stderr=True, soft_wrap=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=num_cells)

        def on_result(result: CellResult) -> None:
            progress.advance(bar)
            head = f"[{progress.tasks[0].completed:.0f}/{num_cells}] {cell_name(result)}: "
            console.print(
                plain(head) + styled(result) + plain(f" ({result.seconds:.1f} s)" if result.seconds else "")
            )

        yield on_result
