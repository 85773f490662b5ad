"""How a Hugging Face model is called and asked for its loss, and how its modules are read."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runners.cell import Cell
from runners.jobs.reference import ReferenceSpec
from runners.models.batch import IGNORED, Microbatch
from runners.models.vision import family_of
from runners.traits import LossCall


def autocast(cell: Cell | ReferenceSpec, device: torch.device) -> AbstractContextManager[Any]:
    if not cell.autocasts:
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, cell.dtype.torch_name))


def forward_inputs(model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    """The arguments of a rank's forward pass."""
    inputs = {
        "input_ids": microbatch.input_ids,
        "position_ids": microbatch.position_ids,
        "attention_mask": microbatch.attention_mask,
    }
    return accepted(model, {**inputs, "use_cache": False}) | picture_inputs(model, microbatch)


def reference_inputs(model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    """The arguments of the reference's forward pass. Its rows are unpadded, and need no positions or mask."""
    inputs = accepted(model, {"input_ids": microbatch.input_ids, "use_cache": False})
    return inputs | picture_inputs(model, microbatch)


def picture_inputs(model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    if not microbatch.pictures:
        return {}
    family, ids = family_of(model.config), microbatch.input_ids
    assert family
    return family.tower_arguments(microbatch.pictures, ids.device) | family.text_arguments(
        ids == family.token
    )


def accepted(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs that the model's `forward` takes. A model with its own code may take only some."""
    parameters = inspect.signature(type(model).forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in inputs.items() if takes_any or name in parameters}


def main_output(output: Any) -> Any:
    """The hidden states in a module's output. Some modules return them first in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def loss_inputs(call: LossCall | None, microbatch: Microbatch, divisor: int) -> dict[str, Any]:
    labels = microbatch.labels
    if call is None:
        return {}
    if call == "mean":
        return {"labels": F.pad(labels[:, :-1], (1, 0), value=IGNORED)}
    if call == "mean_of_shifted":
        return {"labels": labels}
    return {"labels": labels, "shift_labels": labels, "num_items_in_batch": divisor}


def divided_loss(call: LossCall | None, output: Any, microbatch: Microbatch, divisor: int) -> Tensor:
    """The microbatch's summed loss over `divisor`, from what the model returned for `loss_inputs`."""
    if call is None:
        logits = output.logits.to(torch.promote_types(output.logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, 1), microbatch.labels.flatten(), reduction="sum") / divisor
    if call == "sum":
        return output.loss
    loss = output.loss.to(torch.promote_types(output.loss.dtype, torch.float32))
    count = int((microbatch.labels != IGNORED).sum())
    # The mean over no labels is NaN, though its gradient is zero.
    return loss * (count / divisor) if count else loss.nan_to_num() * 0


def is_norm(module: nn.Module) -> bool:
    """Whether it is a norm, by its class's name, since the families' norms have no common base class."""
    return "Norm" in type(module).__name__
