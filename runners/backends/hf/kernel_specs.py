"""What `hf` can run with Liger's kernels, and with flash-linear-attention's."""

from collections.abc import Iterator

from runners.backends.hf.spec import HfSpec
from runners.cell import Cell
from runners.obstacles import Unjudged

# Of the shipped miniatures. For any other family, the patch asks the installed release.
_WITHOUT_LIGER = ("glm4_moe", "gpt2", "nemotron_h", "qwen2_moe")


class LigerSpec(HfSpec):
    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.model.traits.model_type in _WITHOUT_LIGER:
            yield f"Liger has no kernels for {cell.model.traits.model_type}"
        if cell.layout.tp > 1:
            yield Unjudged("matrix runs Liger without tp")
        yield from super().obstacles(cell)


class FlaSpec(HfSpec):
    def obstacles(self, cell: Cell) -> Iterator[str]:
        if "linear_num_key_heads" not in cell.model.traits.config.values:
            yield f"{cell.model.name} has no gated delta net for flash-linear-attention to run"
        yield from super().obstacles(cell)
