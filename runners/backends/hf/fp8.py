"""Gives a Hugging Face model torchao's fp8 linear layers."""

from dataclasses import replace
from typing import Any

from torch import nn

from runners.errors import unknown
from runners.models.training.fp8_layers import fp8_matrices
from runners.parameters import ParameterSet

RECIPE_OPTION = "fp8_recipe"


def convert_to_fp8(model: nn.Module, parameters: ParameterSet, recipe: Any = None) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.config import Float8LinearRecipeName

    recipes = [known.value for known in Float8LinearRecipeName]
    if recipe is not None and recipe not in recipes:
        raise unknown(RECIPE_OPTION, str(recipe), recipes)
    # A weight's gradient sums over the tokens, and a GPU needs their number padded to a multiple of 16.
    config = replace(Float8LinearConfig.from_recipe_name(recipe or "tensorwise"), pad_inner_dim=True)
    chosen = set(fp8_matrices(parameters))
    convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: f"{name}.weight" in chosen
    )
