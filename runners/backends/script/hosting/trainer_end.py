"""Ends a Trainer's loop as its last step would, so that the script goes on to save its model."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from runners.backends.script.wrapping import around


class TrainerEnd:
    def __init__(self, stop: Callable[[], None]) -> None:
        """`stop` is called if the script then starts an evaluation, which may take hours."""
        self._trainer: Trainer | None = None
        self.has_begun = False

        @around("train", Trainer)
        def keep_trainer(original: Callable[..., Any], trainer: Trainer, *rest: Any, **more: Any) -> Any:
            self._trainer = trainer
            return original(trainer, *rest, **more)

        def stop_first(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            if self.has_begun:
                stop()
            return original(*arguments, **options)

        for name in ("evaluate", "predict"):
            around(name, Trainer)(stop_first)

    def begin(self) -> bool:
        """Returns whether the script will now leave its loop by itself."""
        # With that setting it would save the weights of another step.
        if self.has_begun or not self._trainer or self._trainer.args.load_best_model_at_end:
            return False
        self._trainer.control.should_training_stop = self.has_begun = True
        return True
