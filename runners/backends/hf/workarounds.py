"""A patch that avoids a known fault. It runs only where a backend file or a fault's `workaround` names it."""

from transformers import PreTrainedModel


def divide_expert_gradients_once(model: PreTrainedModel) -> None:
    """In fp16, FSDP2 applies the factor twice on a group of one rank, so it is given the root."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.set_gradient_divide_factor(model.config.distributed_config.dp_size**0.5)
