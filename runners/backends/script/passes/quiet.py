"""Turns off what would make a script's model differ from the truth by chance."""

from torch import nn

from runners.models.hf.config import is_noise


def turn_off_noise(model: nn.Module) -> bool:
    """Returns whether any was on."""
    was_on = False
    for owner in (model.config, *model.modules()):
        is_dropout = "Dropout" in type(owner).__name__
        for name, value in list(vars(owner).items()):
            is_rate = is_noise(name) or name == "neftune_noise_alpha" or (name == "p" and is_dropout)
            if is_rate and isinstance(value, float) and value:
                setattr(owner, name, 0.0)
                was_on = True
        if isinstance(owner, nn.Embedding):
            owner.padding_idx = None  # as in the truth, the pad token's row gets its gradient
    return was_on
