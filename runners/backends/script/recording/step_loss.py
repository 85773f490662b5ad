"""The loss that a script has run backward from since its last step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.backends.script.passes import loss_gradient
from runners.backends.script.passes.watch import Pass
from runners.trace.records import LossShape, loss_tolerance


@dataclass
class StepLoss:
    value: float = 0.0
    has_bypass: bool = False  # some of its gradient went past the recorded outputs
    is_rounded: bool = False  # it was computed in 16 bits
    num_not_finite: int = 0  # of its backward passes

    def add(self, losses: Sequence[Tensor], factors: Sequence[Tensor | None], passes: Sequence[Pass]) -> None:
        for loss, factor in zip(losses, factors, strict=True):
            if loss.numel() == 1:
                value = (loss.detach().double() * (1 if factor is None else factor)).sum().item()
                self.value += value
                # A loss scale alone can take an fp16 number to infinity.
                self.num_not_finite += math.isnan(value) or (
                    math.isinf(value) and loss.dtype != torch.float16
                )
        roots = [loss.grad_fn for loss in losses]
        barriers = [node for one in passes for node in one.outputs.nodes]
        self.has_bypass |= loss_gradient.reaches_weights(roots, barriers)
        self.is_rounded |= loss_gradient.has_16_bit_values(roots, barriers)

    def read_shape(self, passes: Sequence[Pass], dtype: torch.dtype, loss_scale: float) -> LossShape:
        """This also puts the gradient at each pass's logits into that pass's sink."""
        losses = [loss_gradient.PassLoss.of(one.outputs, one.targets) for one in passes]
        value = None if any(one.balances for one in passes) else self.value
        shape = loss_gradient.shape_of(losses, value, dtype, self.is_rounded)
        for one, loss in zip(passes, losses, strict=True):
            if loss:
                loss.report(one.sink, one.inputs.tokens, shape, loss_scale)
                if loss.misfit > loss_tolerance(dtype):
                    one.take_next_tokens_as_labels()
        return shape
