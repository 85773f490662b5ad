"""What the `paddle` backend can run."""

from collections.abc import Iterator

from runners.backends.spec import BackendSpec, undivided
from runners.cell import Cell
from runners.obstacles import Unjudged


class PaddleSpec(BackendSpec):
    layout_parts = ("tp", "pp")
    methods = ("forward", "weights")
    reports_layers = True
    reads_model_folder = True

    def obstacles(self, cell: Cell) -> Iterator[str]:
        traits = cell.model.traits
        layout = cell.layout
        if cell.dtype.num_bytes != 4:
            yield f"Paddle's CPU build has no matrix product in {cell.dtype.name}"
        if layout.pp > 2:
            # A group tags its messages with one running count, which a middle stage advances twice as fast.
            yield "Paddle's gloo group hangs in a pipeline of more than 2 stages"
        yield from undivided(traits.num_heads, "heads", "tp", layout)
        yield from undivided(traits.num_kv_heads, "KV heads", "tp", layout)
        for size in traits.mlp_sizes:
            yield from undivided(size, "MLP channels", "tp", layout)
        if traits.model_type != "llama":
            yield Unjudged(f"on paddle, matrix runs only Llama, not {traits.model_type}")
