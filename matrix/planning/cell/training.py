"""Decides how a cell trains: by our recipe, with whatever its backend declares laid over that."""

from collections.abc import Iterator

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from runners.backends.spec import BackendSpec
from runners.base.records import Record
from runners.cell import Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.errors import prefixed
from runners.models.training.prediction_head import with_prediction_head
from runners.notes import not_tested
from runners.obstacles import Unjudged
from runners.recipe import CannotFollow, Objective, Recipe

_DEFINITIONS = {
    "pooled": "Hugging Face's definition, which pools the routers of all layers",
    "per_layer": "Megatron's definition, a sum over the layers. That is another loss than Hugging Face's",
}


class RecipeFile(Record):
    eps: PositiveFloat
    betas: tuple[float, float]
    weight_decay: NonNegativeFloat
    clip_fraction: PositiveFloat
    miniature_lr: PositiveFloat
    checkpoint_lr: PositiveFloat
    small_eps_lr: PositiveFloat
    full_lr_steps: PositiveInt

    def recipe(self, miniature: bool, steps: int, lr: float | None, small_eps: bool = False) -> Recipe:
        usual = self.miniature_lr if miniature else self.checkpoint_lr
        usual = min(usual, self.small_eps_lr) if small_eps else usual
        shared = self.model_dump(include=set(Recipe.model_fields))
        return Recipe(lr=lr or usual * min(1.0, self.full_lr_steps / steps), **shared)


def follow_declarations(cell: Cell, spec: BackendSpec, small_eps_recipe: Recipe) -> Cell:
    """The cell with its backend's objective and recipe.

    `small_eps_recipe` takes the place of the cell's own if the backend declares a smaller Adam eps. The
    checks that need something which the truth cannot follow become `unjudged`.
    """
    lacking: dict[str, str] = {}  # what the truth cannot follow, by check
    with prefixed(f"Backend {cell.backend.name}"):
        try:
            cell = _with_objective(cell, _objective(cell, spec))
        except CannotFollow as what:
            lacking |= {name: str(what) for name, check in CHECK_SPECS.items() if check.judges_training}
        try:
            recipe = spec.recipe(cell)
            if recipe.optimizer != "sgd" and recipe.eps < cell.recipe.eps:
                recipe = spec.recipe(cell.but(recipe=small_eps_recipe))
            cell = cell.but(recipe=recipe)
        except CannotFollow as what:
            lacking = {
                name: str(what) for name, check in CHECK_SPECS.items() if check.judges_updates
            } | lacking
    if cell.objective.prediction_depth:
        generating = (name for name, check in CHECK_SPECS.items() if check.generates)
        lacking |= dict.fromkeys(generating, "generation from a model with a prediction head")
    lost = [check for check in cell.checks if check in lacking]
    return cell.with_obstacles(
        {check: Unjudged(f"the truth cannot follow {lacking[check]}") for check in lost}
    )


def _with_objective(cell: Cell, objective: Objective) -> Cell:
    depth = objective.prediction_depth
    return cell.but(
        objective=objective, model=with_prediction_head(cell.model, depth) if depth else cell.model
    )


def _objective(cell: Cell, spec: BackendSpec) -> Objective:
    backend = cell.backend
    objective = spec.objective(cell).but(function=backend.objective)
    if backend.loss_mean:
        objective = objective.but(loss_mean=backend.loss_mean)
    if backend.balancing_loss and objective.balances:
        objective = objective.but(balancing_loss=backend.balancing_loss)
    if cell.model.trust_remote_code and cell.model.traits.behaviour.loss_call:
        objective = objective.but(
            is_models_own=objective.loss_mean == "tokens" and cell.layout.pp == 1 and not objective.function
        )
    if objective.has_router_loss and not cell.model.traits.routers:
        raise CannotFollow(f"the balancing loss of the routers of {cell.model.traits.model_type}")
    if objective.depends_on_microbatches and cell.layout.cp > 1:
        what = "a balancing loss" if objective.has_router_loss else "a mean of microbatch means"
        raise CannotFollow(f"{what} under cp")
    return objective


def training_notes(cell: Cell, typed_lr: float | None) -> Iterator[str]:
    objective = cell.objective
    asked = cell.model.traits.balancing_coefficient
    if not cell.num_steps:
        return
    on = f"{cell.model.name} on {cell.backend.in_notes}"
    if typed_lr and cell.backend.script:
        yield f"{cell.backend.in_notes} is a script, whose own rate was used in place of lr=."
    elif typed_lr and cell.recipe.lr != typed_lr:
        yield f"{cell.backend.in_notes} declares the rate {cell.recipe.lr:g}, which was used in place of lr=."
    if objective.loss_mean == "microbatches":
        yield f"{cell.backend.in_notes} is judged as a mean of microbatch means, not as a mean over tokens."
    if objective.prediction_depth and cell.model.whole_depth:
        yield not_tested(f"With depth=, the prediction head of {cell.model.name} is random, and not its own.")
    routers = objective.routers
    if asked and not (objective.balances or routers.row_balancing or routers.global_balancing):
        yield f"{on} trains without the balancing loss that the model's config asks for."
    coefficient = objective.balancing_coefficient
    if objective.balances and (objective.balancing_loss != "pooled" or coefficient != asked):
        definition = _DEFINITIONS[objective.balancing_loss]
        yield f"{on} has a balancing loss with the coefficient {coefficient:g}, by {definition}."
