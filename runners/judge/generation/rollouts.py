"""Compares the log-probabilities of generated tokens with those of one pass of the truth."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runners.cell import Cell, Check
from runners.declared.phases import DECODE
from runners.generation import Form, Rollout
from runners.judge.compare.activations import Comparer
from runners.judge.compare.routing import read_routing, regrets
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, failures
from runners.judge.floors.distances import LEAST_LOSS_FLOOR, at_least
from runners.judge.generation.forms import Forms, Noise
from runners.judge.reference.model import ReferenceModel, Routing
from runners.judge.reference.tensors import floor_key
from runners.models.checkpoint.source import Source, open_source
from runners.models.rollouts import scored_batch
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.result import Cause, Series

_KEY = DECODE, Kind.TOKEN_LOSS, ""
_FORMS: tuple[Form, ...] = "raw", "tempered", "processed"
_SIGMAS = 5
_LEAST_OPEN_SHARE = 0.1  # of the tokens, at which the sampler must have had a choice


class Scoring:
    """Its tensors have the shape [prompts, new tokens]."""

    def __init__(
        self,
        evidence: Evidence,
        cell: Cell,
        source: Source,
        rollout: Rollout,
        recording: Recording,
        expected: Form | None = None,
    ) -> None:
        """Of two forms that fit the engine's values, the `expected` one is taken."""
        self._evidence, self.cell, self.source, self.request = evidence, cell, source, rollout.request
        self._expected = self.request.simplest(expected or "raw")
        self.batch = scored_batch(rollout)
        self.sampled = torch.tensor(
            [generation.log_probs for generation in rollout.generations], dtype=torch.float64
        )
        self.routing, self._problems = read_routing(cell, recording, self.batch.num_tokens)
        comparison = evidence.compare(cell, source, self.batch)
        self.model, self._reference = comparison.truth, comparison.score(DECODE, self.routing)
        self._raw = self.by_prompt(-self._reference.tensor(*_KEY)[:, 0])
        self._floor, least = self._reference.floors[floor_key(*_KEY)], LEAST_LOSS_FLOOR
        self._most_rms = at_least(self._floor.rms, least) * cell.limits.rms
        self._most = at_least(self._floor.worst, least) * cell.limits.position

    def by_prompt(self, by_token: Tensor) -> Tensor:
        return by_token[self.batch.labelled].view_as(self.sampled)

    def by_token(self, by_prompt: Tensor) -> Tensor:
        return by_prompt.new_zeros(self.batch.num_tokens).masked_scatter(self.batch.labelled, by_prompt)

    def blank_forms(self, is_exact: bool = False) -> Forms:
        labels = torch.tensor([label for document in self.batch.documents for label in document.labels])
        noise = Noise() if is_exact else Noise(self._most_rms, self._most)
        return Forms(self.request, labels, self.by_token(self.sampled), noise)

    def _forms_of(self, model: ReferenceModel, routing: Routing) -> Forms:
        model.forward(self.batch, forms := self.blank_forms(), routing)
        return forms

    @cached_property
    def _forms(self) -> Forms:
        return self._forms_of(self.model, self.routing)

    def _truth_in(self, form: Form) -> Tensor:
        return self._raw if form == "raw" else self.by_prompt(self._forms.values[form])

    @cached_property
    def form(self) -> Form:
        """The form that the engine's values have. If none fits, the nearest."""

        def errors_in(form: Form) -> Tensor:
            return self._errors(self.sampled, self._truth_in(form), form)

        # A top-p of 0.95 shifts every value alike, by less than the noise of 16 bits. Their mean shows it.
        errors = errors_in(self._expected)
        if self._is_small(errors) and errors.mean().abs() <= _SIGMAS * errors.std() / errors.numel() ** 0.5:
            return self._expected
        forms = list(dict.fromkeys(map(self.request.simplest, (self._expected, *_FORMS))))
        if fitting := [form for form in forms if self._is_small(errors_in(form))]:
            return min(fitting, key=lambda form: errors_in(form).mean().abs().item())
        return min(forms, key=lambda form: (self.sampled - self._truth_in(form)).abs().median().item())

    @property
    def blindness(self) -> str | None:
        """Why its values could not have shown a fault."""
        if self.form == "raw" or (self.truth.abs() > self._most).double().mean() > _LEAST_OPEN_SHARE:
            return None
        return (
            f"taken {self.request.describe(self.form)}, nearly every log-probability is 0, whatever the "
            "model computes; raise temperature=, top_k= or top_p="
        )

    @property
    def truth(self) -> Tensor:
        return self._truth_in(self.form)

    def _errors(self, one: Tensor, other: Tensor, form: Form) -> Tensor:
        """In the units of the floor, which is that of the model's own log-probabilities."""
        return (one - other) * (1 if form == "raw" else self.request.temperature)

    def _is_small(self, errors: Tensor) -> bool:
        return bool(errors.square().mean().sqrt() <= self._most_rms and errors.abs().max() <= self._most)

    @property
    def errors(self) -> Tensor:
        return self._errors(self.sampled, self.truth, self.form)

    @property
    def agrees(self) -> bool:
        return self._is_small(self.errors)

    def is_explained_by(self, model: ReferenceModel) -> bool:
        """Whether the engine's values would pass, were this model the truth."""
        forms = self._forms_of(model, self.routing).values
        return any(
            self._is_small(self._errors(self.sampled, self.by_prompt(forms[form]), form)) for form in _FORMS
        )

    def can_tell_from(self, model: ReferenceModel) -> bool:
        """Whether an engine that served this model would have failed."""
        forms = self._forms_of(model, self.routing)
        errors = self._errors(self.by_prompt(forms.values[self.form]), self.truth, self.form)
        return not self._is_small(errors) or bool(forms.is_cut_off.any())

    def compare(self, check: Check) -> tuple[list[Finding], Comparer]:
        comparer, labelled = self._evidence.comparer(check, self._reference), self.batch.labelled
        piece = Piece("", -(self._raw + self.errors).view(-1, 1), tokens=labelled.nonzero()[:, 0])
        findings = comparer.by_token("", _KEY, [(0, piece)], 1, labelled)
        if failures(findings):
            findings = [replace(finding, **self._first_wrong) for finding in findings]
        comparer.series["error by position"] = Series(
            labels=tuple(map(str, range(1, self.sampled.shape[1] + 1))),
            values=self.errors.abs().amax(0).tolist(),
            reference=(self._floor.worst,) * self.sampled.shape[1],
        )
        routed = [*self._problems, *failures(regrets(self.cell, self._reference, DECODE, self.routing))]
        return findings + routed + ([] if failures(findings) else list(self._cut_off())), comparer

    def _cut_off(self) -> Iterator[Finding]:
        if self.request.truncates and (is_cut_off := self.by_prompt(self._forms.is_cut_off)).any():
            step = int(is_cut_off.any(0).nonzero()[0])
            share = f"{int(is_cut_off.sum())} of {is_cut_off.numel()}"
            yield broken(
                f"generated token {step + 1}", f"{share} tokens are ones that top_k or top_p rule out"
            )

    @cached_property
    def _first_wrong(self) -> dict[str, Any]:
        errors = self.errors.abs().nan_to_num(torch.inf)
        # A small fault may stand out at no single token, but it does over all the prompts.
        is_wrong = (errors > self._most) | (errors.square().mean(0).sqrt() > 2 * self._most_rms) & (
            errors > self._most_rms
        )
        is_wrong = is_wrong if is_wrong.any() else errors >= min(self._most_rms, errors.max().item())
        step = int(is_wrong.any(0).nonzero()[0])
        prompt = int((errors[:, step] * is_wrong[:, step]).argmax())
        position = len(self.request.prompts[prompt]) + step
        own, truth = self.sampled[prompt, step].item(), self.truth[prompt, step].item()
        what = f"log p is {own:.6g}, not {truth:.6g}, at position {position} of sequence {prompt + 1}"
        first = "the prompt's own pass was right" if step else "the prompt's own pass is already wrong"
        causes = list(self._causes(is_wrong))
        return {
            "where": f"generated token {step + 1}",
            "what": "; ".join([what, first, *causes]),
            "cause": None if causes else Cause.UNEXPLAINED,
        }

    def _causes(self, is_wrong: Tensor) -> Iterator[str]:
        if self.cell.model.adapter:
            base = self.cell.but(model=self.cell.model.base)
            if self.is_explained_by(self._evidence.truth(base, open_source(base, self.source.folder))):
                yield "it serves the base model, and ignores the adapter"
        lengths = torch.tensor([len(prompt) for prompt in self.request.prompts])
        is_longest = lengths == lengths.max()
        if self._is_small(self.errors[is_longest]) and is_wrong[~is_longest].any(1).all():
            yield "only the longest prompt is right, as when left padding is counted as positions"


def note_what_was_not_crossed(evidence: Evidence, rollout: Rollout) -> None:
    longest = max(map(len, rollout.request.prompts)) + rollout.request.new_tokens
    if (window := min(filter(None, evidence.traits.windows), default=0)) >= longest:
        evidence.not_witnessed(f"the cache beyond the window of {window} tokens", "new_tokens= is too small")
