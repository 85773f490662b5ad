"""What `averaged.Averaged` can run. The planner imports this module, so it imports no torch."""

from collections.abc import Iterator

from runners.backends.spec import BackendSpec
from runners.cell import Cell
from runners.layout import Layout


class AveragedSpec(BackendSpec):
    layout_parts = ("dp",)

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.dtype.name != "fp32":
            yield "averaged keeps no fp32 master weights, so it runs only in fp32"
        if cell.model.traits.moe_layers:
            yield "averaged does not report which experts it chose"

    def reload_layouts(self, saved: Layout) -> list[Layout]:
        """Every rank holds the whole model, so any number of ranks can load it."""
        return [Layout(dp=saved.dp + 1)]
