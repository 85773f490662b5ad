"""What a Trainer says of its loss: its settings, and the batch that it computes each loss from."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from transformers import Trainer

from runners.backends.script.passes.fields import keep_fields
from runners.backends.script.passes.watch import Pass, PassWatch
from runners.backends.script.recording.losses.trl_settings import head_temperature, read_formula
from runners.backends.script.wrapping import around, ours
from runners.formulas import Grpo, Rewards
from runners.recipe import CannotFollow
from runners.trace.loss_record import DeclaredLoss


class TrainerLoss:
    def __init__(self, watch: PassWatch, wants_fields: bool) -> None:
        self._watch, self._wants_fields = watch, wants_fields
        self.balancing_coefficient: float | None = None  # TRL's, in place of that of the model's config
        self.declared = DeclaredLoss()  # of the latest pass
        watched: set[type] = set()

        @around("train", Trainer)
        def watch_trainer(original: Callable[..., Any], trainer: Trainer, *rest: Any, **more: Any) -> Any:
            self.balancing_coefficient = getattr(trainer, "router_aux_loss_coef", None)
            if type(trainer) not in watched:
                watched.add(type(trainer))
                around("compute_loss", type(trainer))(self._compute_loss)
            return original(trainer, *rest, **more)

    def _compute_loss(
        self, original: Callable[..., Any], trainer: Trainer, model: Any, inputs: Any, *rest: Any, **more: Any
    ) -> Any:
        batch = dict(inputs) if isinstance(inputs, Mapping) else {}  # it may take entries out
        earlier = list(self._watch.passes)
        loss = original(trainer, model, inputs, *rest, **more)
        if passes := [one for one in self._watch.passes if not any(one is other for other in earlier)]:
            self._see(trainer, batch, passes)
        return loss

    @ours
    def _see(self, trainer: Trainer, batch: Mapping[str, Any], passes: list[Pass]) -> None:
        is_fused = all(one.outputs.token_losses is not None for one in passes)
        declared = DeclaredLoss(
            temperature=head_temperature(trainer) if is_fused else 1.0,
            has_fewer_tokens=batch.get("sampling_mask") is not None,
        )
        try:
            formula = read_formula(trainer)
            if formula and not ((is_fused or isinstance(formula, Rewards)) and len(passes) == 1):
                raise CannotFollow(f"{formula.name} that does not call the model as TRL's trainer does")
            self.declared = declared.but(formula=formula)
        except CannotFollow as what:
            self.declared = declared.but(uncovered=str(what))
        if isinstance(self.declared.formula, Rewards) and isinstance(batch.get("margin"), Tensor):
            batch = {**batch, "margin": batch["margin"].repeat(2)}  # a pair has two rows
        if self._wants_fields or isinstance(self.declared.formula, Grpo | Rewards):
            for forward in passes:
                keep_fields(forward, batch)
