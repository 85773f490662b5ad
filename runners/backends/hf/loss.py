"""A microbatch's share of the batch's loss, from what a Hugging Face model returns."""

import sys
from typing import Any

from torch import Tensor, nn

from runners.backends.protocol import Setup
from runners.models.batch import Microbatch
from runners.models.hf.calls import divided_loss, forward_inputs, loss_inputs


def training_inputs(setup: Setup, model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    """The model's arguments for a forward pass that also returns the loss."""
    for_loss = loss_inputs(setup.traits.behaviour.loss_call, microbatch, setup.loss_divisor(microbatch))
    return forward_inputs(model, microbatch) | for_loss


def share_of_loss(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The microbatch's share of the loss. Its balancing loss is averaged, where the model adds it whole."""
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        divisor = setup.loss_divisor(microbatch)
        return divided_loss(setup.traits.behaviour.loss_call, output, microbatch, divisor)
    # The model adds the loss whether or not the backend file's `balancing_loss` turns it off.
    share = setup.cell.objective.balances / (setup.num_microbatches * setup.layout.dp)
    correction = share * _without_padding(setup, model, output, microbatch) - output.aux_loss
    return output.loss + model.config.router_aux_loss_coef * correction


def _without_padding(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The balancing loss over the real tokens. Packed and empty rows have no mask that hides the rest."""
    is_real = microbatch.tokens >= 0
    mask = microbatch.attention_mask
    if not is_real.any():
        return 0 * output.aux_loss
    if is_real.all() or (mask is not None and is_real.equal(mask.bool())):
        return output.aux_loss
    modules = (sys.modules[base.__module__] for base in type(model).__mro__)
    family = next(module for module in modules if hasattr(module, "load_balancing_loss_func"))
    return family.load_balancing_loss_func(
        output.router_logits, setup.traits.num_experts, setup.traits.experts_per_token, is_real.long()
    )
