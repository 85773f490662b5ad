"""The loss that a script has run backward from since its last step."""

import math
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from runners.backends.script.passes import loss_gradient
from runners.backends.script.passes.bypass import Bypass
from runners.backends.script.passes.fields import keep_fields, variables_of_callers
from runners.backends.script.passes.loss_gradient import PassLoss
from runners.backends.script.passes.loss_graph import rounding_between
from runners.backends.script.passes.loss_terms import has_z_loss_alone, loss_terms, smoothed_targets
from runners.backends.script.passes.watch import Pass, PassWatch, gathered
from runners.backends.script.recording.losses.trainer_loss import TrainerLoss
from runners.cell import Cell
from runners.models.batch import IGNORED
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.recipe import RECORDED
from runners.trace.loss_record import LossRecord, Rounding, loss_tolerance

# What is recorded of the loss, token by token, in each pass's sink.
LOSS_KINDS = {
    Kind.TOKEN_LOSS,
    Kind.TOKEN_WEIGHT,
    Kind.LOGIT_GRAD,
    Kind.LOSS_TERMS,
    Kind.HIDDEN_GRAD,
    Kind.IMBALANCE_GRAD,
}


class StepLoss:
    def __init__(self, cell: Cell, watch: PassWatch) -> None:
        self._cell, self._watch = cell, watch
        self._has_function = cell.objective.function not in (None, RECORDED)
        self._trainer = TrainerLoss(watch, self._has_function)
        self.forget()

    def forget(self) -> None:
        self._value = 0.0
        self._bypass = Bypass(records=self._cell.objective.function == RECORDED)
        self._rounding: Rounding = "none"
        self.num_not_finite = 0  # of its backward passes

    def may_reveal_adapters(self) -> bool:
        """A loss such as DPO's takes the model with its adapter off for the one that it started from."""
        return not self._cell.objective.function

    def add(self, losses: Sequence[Tensor], factors: Sequence[Tensor | None]) -> None:
        """Call this before each backward pass. A pipeline's earlier stages start theirs from activations."""
        scalars = [(loss, factor) for loss, factor in zip(losses, factors, strict=True) if loss.numel() == 1]
        for loss, factor in scalars:
            value = (gathered(loss).double() * (1 if factor is None else gathered(factor))).sum().item()
            self._value += value
            # A loss scale alone can take an fp16 number to infinity.
            self.num_not_finite += math.isnan(value) or (math.isinf(value) and loss.dtype != torch.float16)
        passes = self._watch.passes
        if not scalars and any(one.microbatch is not None for one in passes):
            return
        if self._has_function and passes and not passes[-1].outputs.fields and passes[-1].microbatch is None:
            keep_fields(passes[-1], variables_of_callers(passes[-1].inputs.ids))
        for one in passes:
            one.outputs.watch_original_logits()
        roots = [loss.grad_fn for loss in losses]
        barriers = [node for one in passes for node in one.outputs.nodes]
        self._bypass.watch(roots, passes)
        self._rounding = max(self._rounding, rounding_between(roots, barriers), key=get_args(Rounding).index)

    def close(self, passes: Sequence[Pass], sink: Sink, loss_scale: float) -> LossRecord:
        """Puts the loss into `sink`, and the gradient at each pass's logits into that pass's own."""
        if not (passes := [one for one in passes if one.has_head]):
            return LossRecord()
        sink.loss(self._value / loss_scale)
        dtype = getattr(torch, self._cell.dtype.torch_name)
        balances = any(one.balances for one in passes)
        losses = [_read_pass(one, loss_tolerance(dtype)) for one in passes]
        value = None if balances else self._value
        shape = loss_gradient.shape_of(losses, value, dtype, self._rounding != "none")
        for one, loss in zip(passes, losses, strict=True):
            if loss and True not in self._bypass.includes_head:
                loss.report(one.sink, one.inputs.tokens, shape, loss_scale)
            _report_bypass(one, loss_scale)
        direct = self._bypass.weight_gradients
        sink.extend(
            Kind.DIRECT_GRAD, (Piece(name, gradient / loss_scale) for name, gradient in direct.items())
        )
        return LossRecord(
            balancing_coefficient=self._coefficient(passes[0]) if balances else 0.0,
            labels_padding=any((one.targets[~one.inputs.is_real] != IGNORED).any() for one in passes),
            declared=self._trainer.declared,
            loss_shape=shape,
            rounding=self._rounding,
            reaches_padding=any(map(_reaches_padding, passes)),
            has_whole_gradient=self._has_whole_gradient(),
        )

    def _has_whole_gradient(self) -> bool:
        bypass, layout = self._bypass, self._cell.layout
        # A weight's gradient is known by the weight's name alone, so each rank must hold all of it.
        is_split = bool(bypass.weight_gradients) and layout.num_ranks > layout.dp
        return bypass.is_complete and len(bypass.includes_head) <= 1 and not is_split

    def _coefficient(self, forward: Pass) -> float:
        if self._trainer.balancing_coefficient is not None:
            return self._trainer.balancing_coefficient
        return getattr(forward.model.config, "router_aux_loss_coef", None) or 0.0


def _read_pass(forward: Pass, tolerance: float) -> PassLoss | None:
    """Also corrects the labels that the gradient's signs gave, where it is not that of a cross entropy."""
    outputs, next_ids = forward.outputs, forward.inputs.next_ids
    logits, gradient = outputs.logits, outputs.logit_gradient
    if not forward.uses_own_loss or logits is None or gradient is None:
        return PassLoss.of(outputs, forward.targets)
    has_no_label = has_z_loss_alone(logits, gradient)
    forward.inferred = forward.targets.masked_fill(has_no_label, IGNORED)
    loss = PassLoss.of(outputs, forward.inferred)
    if not loss or not loss.misfit > tolerance:
        return loss
    targets = smoothed_targets(logits, gradient, next_ids)
    if loss_terms(logits, gradient, targets).misfit > tolerance:  # this gradient does not show its labels
        targets = next_ids.masked_fill(targets == IGNORED, IGNORED)
    forward.inferred = targets.masked_fill(has_no_label, IGNORED)
    return PassLoss.of(outputs, forward.inferred)


def _report_bypass(forward: Pass, loss_scale: float) -> None:
    outputs, tokens = forward.outputs, forward.inputs.tokens
    if outputs.hidden_gradient is not None:
        forward.sink.by_token(Kind.HIDDEN_GRAD, "", outputs.hidden_gradient / loss_scale, tokens)
    if outputs.imbalance_factor:
        factors = torch.full((*tokens.shape, 1), outputs.imbalance_factor / loss_scale)
        forward.sink.by_token(Kind.IMBALANCE_GRAD, "", factors, tokens)


def _reaches_padding(forward: Pass) -> bool:
    outputs, is_padding = forward.outputs, ~forward.inputs.is_real
    if outputs.hidden_gradient is not None and outputs.hidden_gradient[is_padding].any():
        return True
    is_idle = is_padding & (forward.targets == IGNORED)
    return outputs.logit_gradient is not None and bool(outputs.logit_gradient[is_idle].any())
