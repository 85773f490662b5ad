"""A patch that avoids a known fault. It runs only where a backend file or a fault's `workaround` names it."""

from transformers import PreTrainedModel


def divide_expert_gradients_once(model: PreTrainedModel) -> None:
    """Set the experts' gradient divide factor to the square root of the dp size.

    In fp16, FSDP2's `foreach_reduce` applies the factor twice when the group has one rank, as it can for
    experts under ep. Dividing twice by the square root gives the intended result.
    """
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.set_gradient_divide_factor(model.config.distributed_config.dp_size**0.5)
