"""A microbatch's share of the batch's loss, from what a Hugging Face model returns."""

import sys
from typing import Any

from torch import Tensor, nn

from runners.backends.protocol import Setup
from runners.models.batch import Microbatch
from runners.models.hf.calls import divided_loss, forward_inputs, loss_inputs


def training_inputs(setup: Setup, model: nn.Module, microbatch: Microbatch) -> dict[str, Any]:
    """With these, the model also returns its loss."""
    call, divisor = setup.traits.behaviour.loss_call, setup.loss_divisor(microbatch)
    return forward_inputs(model, microbatch) | loss_inputs(call, microbatch, divisor)


def share_of_loss(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The model adds its whole balancing loss to each microbatch. Here the microbatches average theirs."""
    call, divisor = setup.traits.behaviour.loss_call, setup.loss_divisor(microbatch)
    if not isinstance(getattr(output, "aux_loss", None), Tensor):
        return divided_loss(call, output, microbatch, divisor)
    # The model adds the loss whether or not the backend file's `balancing_loss` turns it off.
    share = setup.cell.objective.balances / (setup.num_microbatches * setup.layout.dp)
    coefficient = model.config.router_aux_loss_coef
    return output.loss + coefficient * (
        share * _without_padding(setup, model, output, microbatch) - output.aux_loss
    )


def _without_padding(setup: Setup, model: nn.Module, output: Any, microbatch: Microbatch) -> Tensor:
    """The balancing loss over the real tokens. Packed and empty rows have no mask that hides the rest."""
    is_real, mask = microbatch.tokens >= 0, microbatch.attention_mask
    if not is_real.any():
        return 0 * output.aux_loss
    if is_real.all() or (mask is not None and is_real.equal(mask.bool())):
        return output.aux_loss
    modules = (sys.modules[each.__module__] for each in type(model).__mro__)
    family = next(module for module in modules if hasattr(module, "load_balancing_loss_func"))
    traits = setup.traits
    return family.load_balancing_loss_func(
        output.router_logits, traits.num_experts, traits.experts_per_token, is_real.long()
    )
