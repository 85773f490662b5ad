"""Watches a head that the script calls after its model, as a chunked loss does to save memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runners.backends.script.passes.loss_gradient import reaches_weights
from runners.backends.script.passes.watch import Pass, PassWatch, Returned, gathered, on_gradient
from runners.recipe import CannotFollow


class LateHead:
    """Of one pass, whose model has returned `hidden`."""

    def __init__(self, watch: PassWatch, forward: Pass, hidden: Tensor) -> None:
        self._watch, self.forward = watch, forward
        self._hidden, self._node = gathered(hidden), hidden.grad_fn
        self._num_positions = self._num_waiting = 0
        self._is_detached = False
        watch.see_hidden_states(hidden)

    @property
    def has_left_the_loss(self) -> bool:
        """The loss has run backward as far as detached hidden states, where its gradient now waits."""
        is_whole = self._num_positions == self._hidden.shape[1] and not self._num_waiting
        return self._is_detached and is_whole and not self.forward.is_trained

    def see_call(self, given: Tensor, logits: Tensor) -> None:
        if self._watch.current is not self.forward or not torch.is_grad_enabled():
            return
        chunk, start = gathered(given), self._num_positions
        stop = start + chunk.shape[1]
        if not chunk.equal(self._hidden[:, start:stop].to(chunk.dtype)):
            raise CannotFollow(
                "a head that is called after its model, and not on runs of positions of its output"
            )
        self._num_positions = stop
        self._is_detached = given.is_leaf or reaches_weights([given.grad_fn], [self._node])
        self._num_waiting += 1
        on_gradient(logits, self._see_gradient)
        self.forward.is_open = True  # each chunk adds its logits
        self._watch.see_outputs(Returned(self.forward.inputs.own_positions[start:stop], logits=[logits]))

    def _see_gradient(self, _gradient: Tensor) -> None:
        self._num_waiting -= 1


def only_carries_gradient(passes: Sequence[Pass]) -> bool:
    """Whether the next backward pass is no new loss, but takes a chunked one's gradient into the model."""
    head = getattr(passes[-1].adapter, "late_head", None) if passes else None
    return bool(head and head.forward is passes[-1] and head.has_left_the_loss)
