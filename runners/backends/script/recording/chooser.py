"""Decides which of a script's models an optimizer trains, where it has several or none that is known."""

from collections.abc import Iterable

from torch import Tensor, nn

from runners.backends.script.adapter import TrainedModel
from runners.backends.script.passes.watch import Pass, PassWatch
from runners.backends.script.steps.stepping import Stepper
from runners.backends.script.steps.torch_steps import TorchSteps
from runners.recipe import CannotFollow

# An optimizer may take a few empty steps, as when its state is made ready for a load.
_MAX_EMPTY_STEPS = 8


class ModelChooser:
    def __init__(self, watch: PassWatch, is_own: bool) -> None:
        """A model that `is_own` is found only at its first call."""
        self._watch, self._is_own = watch, is_own
        self._chosen: nn.Module | None = None
        self._num_empty_steps = 0

    def passes_for(self, stepper: Stepper) -> list[Pass]:
        """Those of the model that this optimizer trains. A reference model's may have had gradients too."""
        trained = [forward for forward in self._watch.passes if forward.is_trained]
        by_model = {forward.model: forward for forward in trained}
        if len(by_model) > 1:
            opened = {model: one.adapter.open(model).parameters.values() for model, one in by_model.items()}
            stepped = [model for model in by_model if _holds(stepper, opened[model])]
        else:
            stepped = list(by_model)
        if len({*stepped, self._chosen} - {None}) > 1:
            raise CannotFollow("a script that trains several models of one class")
        if stepped:
            self._chosen = stepped[0]
        elif not self._chosen:
            self._require_known_model()
        return [forward for forward in trained if forward.model in stepped]

    def is_of_a_critic(self, stepper: Stepper, model: TrainedModel) -> bool:
        if not self._watch.critics:
            return False
        theirs = [parameter for critic in self._watch.critics for parameter in critic.parameters()]
        return _holds(stepper, theirs) and not _holds(stepper, model.parameters.values())

    def _require_known_model(self) -> None:
        watch = self._watch
        self._num_empty_steps += 1
        if not (watch.has_model or self._is_own) or self._num_empty_steps > _MAX_EMPTY_STEPS:
            built = f" ({watch.other_models[-1]})" if watch.other_models else ""
            raise CannotFollow(f"the model that the script trains{built}. {watch.wanted}")


def _holds(stepper: Stepper, parameters: Iterable[Tensor]) -> bool:
    if isinstance(stepper, TorchSteps):  # its `groups` would take another model's equal weights for masters
        held = {tensor for group in stepper.optimizer.param_groups for tensor in group["params"]}
        return not held.isdisjoint(parameters)
    return any(members for *_, members in stepper.groups(list(parameters)))
