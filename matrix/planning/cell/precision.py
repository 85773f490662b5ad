"""What planning can tell of a cell in fp8, and of one whose checkpoint is quantized."""

from collections.abc import Iterator

from runners.backends.spec import BackendSpec
from runners.cell import Cell
from runners.models.training.fp8_layers import TILE, fp8_matrices
from runners.notes import not_tested
from runners.obstacles import Unjudged


def precision_obstacles(cell: Cell, spec: BackendSpec) -> Iterator[str]:
    model, name = cell.model, cell.backend.name
    is_server = "forward" not in spec.methods
    if model.quantization and (is_server or spec.reads_model_folder) and not spec.runs_itself:
        yield Unjudged(f"{name} may keep the weights quantized, and matrix judges only dequantized ones")
    if not cell.dtype.fp8_products:
        return
    if is_server:
        yield Unjudged("matrix has no floor for a server's fp8")
    yield from spec.fp8_obstacles(cell)
    if model.is_own:
        yield Unjudged("with model=own the truth would round to fp8 as the script does; use bf16")
    elif model.traits.vision:
        yield Unjudged(
            "matrix has no floor for a vision tower in fp8; use bf16, or an input with no pictures"
        )
    elif not fp8_matrices(model.traits.parameters):
        yield f"{model.name} has no linear layer whose widths {TILE} divides, as fp8 needs"


def precision_notes(cell: Cell, spec: BackendSpec) -> Iterator[str]:
    if not (cell.model.quantization and cell.runnable):
        return
    model, name = cell.model.name, cell.backend.in_notes
    yield not_tested(f"{model} ran dequantized, so no kernel for its quantized weights was tested.")
    if not (cell.backend.checkpoint or spec.dequantizes(cell)):
        yield not_tested(f"At {cell.layout.name}, matrix dequantized {model} for {name}, and no loader did.")
