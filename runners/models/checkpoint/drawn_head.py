"""The weights of a head for multi-token prediction, where the checkpoint has none."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from runners.cell import Computation
from runners.models.checkpoint.files import TEXT_TOWER, weight_files
from runners.models.hf.adapters import revealing_adapter


def drawn_head(cell: Computation, folder: Path | None) -> dict[str, Tensor]:
    """Random tensors for each of the head's blocks of which `folder` stores nothing."""
    traits = cell.model.traits
    if not (folder and traits.prediction_layers):
        return {}
    keys = (key for path in weight_files(folder) for key in safe_open(path, "pt").keys())  # noqa: SIM118
    absent = set(traits.prediction_layers) - {
        traits.anatomy.layer_of(TEXT_TOWER.sub("model.", key)) for key in keys
    }
    return {
        name: revealing_adapter(name, tensor.shape, cell.seed)
        for name, tensor in (traits.parameters.parameters | traits.parameters.buffers).items()
        if tensor.layer in absent
    }
