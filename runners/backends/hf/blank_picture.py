"""Runs the vision tower in every pass, as trainers do under ZeRO and FSDP.

There, a rank whose microbatch has no picture would leave the others alone in the tower's collectives.
"""

from typing import Any

import torch
from torch import nn

from runners.models.vision import family_of
from runners.traits import Traits


def run_tower_in_every_pass(model: nn.Module, traits: Traits) -> None:
    """A pass with no picture gets a blank one, whose features are added to the embedding times zero."""
    if not (traits.vision and (family := family_of(model.config))):
        return
    from PIL import Image

    owner = model.get_submodule(traits.vision.owner)
    blank = family.picture(Image.new("RGB", (family.token_side,) * 2))
    has_picture = False

    def see_call(_owner: nn.Module, _arguments: Any, options: dict[str, Any]) -> None:
        nonlocal has_picture
        has_picture = options.get("pixel_values") is not None

    def add_nothing(_stack: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        if has_picture:
            return None
        embedded = options["inputs_embeds"]
        output = owner.get_image_features(
            **family.tower_arguments([blank], embedded.device), return_dict=True
        )
        features = [output.pooler_output[0], *(of_one[0] for of_one in output.get("deepstack_features", ()))]
        nothing = 0 * torch.stack([feature.float().mean() for feature in features]).sum()
        return arguments, options | {"inputs_embeds": embedded + nothing.to(embedded.dtype)}

    owner.register_forward_pre_hook(see_call, with_kwargs=True)
    # It goes before an engine's own hook, so that all ranks gather the tower's weights first.
    model.get_submodule(traits.anatomy.stack).register_forward_pre_hook(
        add_nothing, with_kwargs=True, prepend=True
    )
