"""Tests a script's own model class alone. It is its own truth, so no comparison shows a fault in it."""

import math
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runners.cell import Cell
from runners.declared.check_specs import CHECK_SPECS
from runners.errors import summarize
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import ReplayJob
from runners.judge.reference.models.own_model import OwnModel
from runners.judge.scripts.finite_differences import wrong_gradient
from runners.models.batch import Batch
from runners.models.checkpoint.source import open_source
from runners.models.hf.calls import main_output
from runners.observe.sink import Sink
from runners.result import CheckResult, Status

_ROUNDING = 1e-9  # of an fp64 output, with room for sums that are taken in another order
_NUM_CUTS = 6
_CHOICES = (torch.topk, Tensor.topk, torch.argmax, Tensor.argmax)
_RANKINGS = (torch.max, Tensor.max, torch.sort, Tensor.sort, torch.argsort, Tensor.argsort)
_ROUNDINGS = (torch.round, Tensor.round, torch.sign, Tensor.sign)


def own_class_results(job: ReplayJob, batch: Batch) -> list[CheckResult]:
    """The results of the checks that the class itself decides. Empty if nothing is wrong with it."""
    cell = job.cell
    try:
        return list(_ClassTests(job, batch).results())
    except Exception as error:  # from the script's own code
        traceback.print_exc()
        reason = f"the model as the script builds it on one rank does not run alone: {summarize(error)[:300]}"
        return _for_outputs(cell, Status.UNJUDGED, reason)


def _for_outputs(cell: Cell, status: Status, reason: str, where: str = "") -> list[CheckResult]:
    checks = [
        check for check in cell.runnable if check != "weights" and not CHECK_SPECS[check].needs_replicas
    ]
    return [CheckResult(check=check, status=status, where=where, reason=reason) for check in checks]


class _SeesJumps(TorchFunctionMode):
    """Notes the operations whose result jumps with their input."""

    def __init__(self, vocab_size: int, length: int) -> None:
        super().__init__()
        self._vocab_size, self._length = vocab_size, length
        self.routes = self.rounds = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A choice among the vocabulary is an accuracy that the model reports.
        self.routes |= function in _CHOICES and args[0].shape[-1] != self._vocab_size
        if function in _RANKINGS and args[0].is_floating_point() and args[0].ndim > 1:
            has_dimension = "dim" in (kwargs or {}) or (len(args) > 1 and isinstance(args[1], int))
            # A softmax that is written by hand takes the largest along the keys.
            self.routes |= has_dimension and args[0].shape[-1] not in (self._vocab_size, self._length)
        self.rounds |= function in _ROUNDINGS and args[0].is_floating_point()
        return function(*args, **kwargs or {})


class _ClassTests:
    def __init__(self, job: ReplayJob, batch: Batch) -> None:
        self._cell, self._batch = job.cell, batch
        self._arguments = (
            ReferenceSpec.of(job.cell),
            open_source(job.cell, job.weights),
            torch.device(job.device),
        )
        self._truth = OwnModel(*self._arguments)
        self._random = torch.Generator().manual_seed(job.cell.seed)
        longest = max(batch.documents, key=lambda document: len(document.ids))
        self._row = torch.tensor([longest.ids])
        self._known = torch.tensor(sorted({token for document in batch.documents for token in document.ids}))

    def results(self) -> Iterator[CheckResult]:
        cell = self._cell
        with _SeesJumps(cell.model.traits.vocab_size, self._row.shape[1]) as jumps:
            first = self._outputs(self._row)
        if where := _first_change(first, self._outputs(self._row)):
            reason = (
                "the model draws random numbers that matrix cannot turn off; give that dropout a rate of 0"
            )
            yield from _for_outputs(cell, Status.UNJUDGED, reason, where)
            return
        self._scatter_weights()
        if fault := self._sees_later_tokens() or self._mixes_rows():
            if self._ignores_earlier_tokens():
                reason = "the model seems to take its token ids as [length, rows]; give it [rows, length]"
                yield from _for_outputs(cell, Status.UNJUDGED, reason)
                return
            yield from _for_outputs(cell, Status.FAIL, fault[1], fault[0])
            return
        if jumps.rounds:
            reason = (
                "the model rounds its values, as quantisation does, so correct runs differ by whole steps"
            )
            yield from _for_outputs(cell, Status.UNJUDGED, reason)
            return
        two_rows = torch.cat([self._row, self._other_tokens(self._row)])
        if cell.num_steps and (fault := wrong_gradient(self._truth, two_rows, self._random)):
            for check in cell.runnable:
                if check == "grads" or CHECK_SPECS[check].judges_updates:
                    yield CheckResult(check=check, status=Status.FAIL, where=fault[0], reason=fault[1])
        if jumps.routes and cell.dtype.num_bytes < 4:
            reason = "near ties flip in 16 bits, and the truth cannot follow this model's routers; use fp32"
            yield from _for_outputs(cell, Status.UNJUDGED, reason)
        # Either may still fail on the script's own rows, or in its dtype.
        for model in (self._truth, OwnModel(*self._arguments, truth=self._truth)):
            model.forward(self._batch, Sink(()), {})

    @torch.no_grad()
    def _scatter_weights(self) -> None:
        """A projection that starts at zero, as a block's last often does, would hide all that it follows."""
        for parameter in self._truth.model.parameters():
            if not parameter.any():
                parameter += self._noise(parameter) / math.sqrt(parameter.shape[-1] if parameter.ndim else 1)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random, dtype=torch.float64).to(like.device)

    def _other_tokens(self, ids: Tensor) -> Tensor:
        """Each differs from the one in its place."""
        shifts = torch.randint(1, len(self._known), ids.shape, generator=self._random)
        return self._known[(torch.searchsorted(self._known, ids) + shifts) % len(self._known)]

    @torch.no_grad()
    def _outputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Of the tapped modules and the head, in the order of the forward pass, as [rows, length, ...]."""
        traits, outputs = self._cell.model.traits, {}
        with ExitStack() as hooks:
            for name, module in zip(traits.tapped_modules, self._truth.tapped_modules(), strict=True):

                def keep(*call: Any, name: str = name) -> None:
                    if main_output(call[-1]).shape[:2] == ids.shape:
                        outputs[name] = main_output(call[-1]).clone()

                hooks.enter_context(module.register_forward_hook(keep))
            logits = self._truth.logits(ids)
        return outputs | {traits.anatomy.head: logits}

    def _sees_later_tokens(self) -> tuple[str, str] | None:
        length, usual = self._row.shape[1], self._outputs(self._row)
        cuts = torch.randint(1, length, (_NUM_CUTS,), generator=self._random).tolist()
        # Two neighbours, since a leak within chunks does not cross the edge of one.
        for cut in dict.fromkeys((length - 1, max(1, length - 2), 1, *cuts)):
            ids = torch.cat([self._row[:, :cut], self._other_tokens(self._row[:, cut:].contiguous())], dim=1)
            changed = self._outputs(ids)
            if where := _first_change(usual, changed, (slice(None), slice(cut))):
                earliest = int(_is_changed(usual[where], changed[where])[0].nonzero()[0])
                reach = "any number of tokens" if not earliest and cut > 2 else _tokens(cut - earliest)
                return where, f"the model is not causal: its output depends on later tokens, {reach} ahead"
        return None

    def _mixes_rows(self) -> tuple[str, str] | None:
        one, other = self._other_tokens(self._row), self._other_tokens(self._row)
        for own in (0, 1):
            batches = ([self._row, beside] if own == 0 else [beside, self._row] for beside in (one, other))
            first, second = (self._outputs(torch.cat(rows)) for rows in batches)
            if where := _first_change(first, second, (slice(own, own + 1),)):
                return where, "its output for one row depends on the other rows of the batch"
        return None

    def _ignores_earlier_tokens(self) -> bool:
        ids = torch.cat([self._other_tokens(self._row[:, :-1].contiguous()), self._row[:, -1:]], dim=1)
        return not _first_change(self._outputs(self._row), self._outputs(ids), (slice(None), slice(-1, None)))


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def _is_changed(one: Tensor, other: Tensor) -> Tensor:
    """For each row and position."""
    return (one - other).flatten(2).norm(dim=-1) > _ROUNDING * one.flatten(2).norm(dim=-1).mean()


def _first_change(
    one: dict[str, Tensor], other: dict[str, Tensor], where: tuple[slice, ...] = ()
) -> str | None:
    return next((name for name in one if _is_changed(one[name], other[name])[where].any()), None)
