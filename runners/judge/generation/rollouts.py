"""Compares the log-probabilities of generated tokens with those of one pass of the truth."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from runners.cell import Cell, Check
from runners.declared.phases import DECODE
from runners.generation import Rollout
from runners.judge.assemble import Malformed, whole
from runners.judge.compare.activations import Comparer
from runners.judge.compare.routing import read_routing, regrets
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, failures
from runners.judge.floors.distances import LEAST_LOSS_FLOOR, at_least
from runners.judge.reference.tensors import floor_key
from runners.models.checkpoint.source import Source
from runners.models.rollouts import scored_batch
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.result import Mismatch, Series

_KEY = DECODE, Kind.TOKEN_LOSS, ""


class Scoring:
    """Its tensors have the shape [prompts, new tokens]."""

    def __init__(
        self, evidence: Evidence, cell: Cell, source: Source, rollout: Rollout, recording: Recording
    ) -> None:
        self._evidence, self._cell, self._request = evidence, cell, rollout.request
        self.batch = scored_batch(rollout)
        self.sampled = torch.tensor(
            [generation.log_probs for generation in rollout.generations], dtype=torch.float64
        )
        self._routing, self._problems = read_routing(cell, recording, self.batch.num_tokens)
        self._comparison = evidence.compare(cell, source, self.batch)
        self._reference = self._comparison.score(DECODE, self._routing)
        self.truth = self._by_prompt(-self._reference.tensor(*_KEY)[:, 0])
        self._floor, least = self._reference.floors[floor_key(*_KEY)], LEAST_LOSS_FLOOR
        self._most_rms = at_least(self._floor.rms, least) * cell.limits.rms
        self._most = at_least(self._floor.worst, least) * cell.limits.position

    def _by_prompt(self, by_token: Tensor) -> Tensor:
        return by_token[self.batch.labelled].view_as(self.sampled)

    def agree(self, one: Tensor, other: Tensor) -> bool:
        errors = (one - other).abs()
        return bool(errors.square().mean().sqrt() <= self._most_rms and errors.max() <= self._most)

    def compare(self, check: Check) -> tuple[list[Finding], Comparer]:
        comparer, labelled = self._evidence.comparer(check, self._reference), self.batch.labelled
        piece = Piece("", -self.sampled.view(-1, 1), tokens=labelled.nonzero()[:, 0])
        findings = comparer.by_token("", _KEY, [(0, piece)], 1, labelled)
        if failures(findings):
            where, what = self._first_wrong()
            findings = [replace(finding, where=where, what=what) for finding in findings]
        errors = (self.sampled - self.truth).abs()
        comparer.series["error by position"] = Series(
            labels=tuple(map(str, range(1, errors.shape[1] + 1))),
            values=errors.amax(0).tolist(),
            reference=(self._floor.worst,) * errors.shape[1],
        )
        routed = [*self._problems, *failures(regrets(self._cell, self._reference, DECODE, self._routing))]
        return findings + routed, comparer

    def _first_wrong(self) -> tuple[str, str]:
        errors = (self.sampled - self.truth).abs().nan_to_num(torch.inf)
        # A small fault may stand out at no single token, but it does over all the prompts.
        is_wrong = (errors > self._most) | (errors.square().mean(0).sqrt() > 2 * self._most_rms) & (
            errors > self._most_rms
        )
        is_wrong = is_wrong if is_wrong.any() else errors >= min(self._most_rms, errors.max().item())
        step = int(is_wrong.any(0).nonzero()[0])
        prompt = int((errors[:, step] * is_wrong[:, step]).argmax())
        position = len(self._request.prompts[prompt]) + step
        own, truth = self.sampled[prompt, step].item(), self.truth[prompt, step].item()
        what = f"log p is {own:.6g}, not {truth:.6g}, at position {position} of sequence {prompt + 1}"
        first = "the prompt's own pass was right" if step else "the prompt's own pass is already wrong"
        return f"generated token {step + 1}", "; ".join([what, first, *self._causes(is_wrong)])

    def _causes(self, is_wrong: Tensor) -> Iterator[str]:
        temperature = self._request.temperature
        tempered = self._comparison.truth.token_losses(self.batch, self._routing, temperature)
        if self.agree(self.sampled * temperature, -self._by_prompt(tempered) * temperature):
            yield f"the log-probabilities were taken after the temperature of {temperature:g}"
        lengths = torch.tensor([len(prompt) for prompt in self._request.prompts])
        is_longest = lengths == lengths.max()
        is_longest_right = self.agree(self.sampled[is_longest], self.truth[is_longest])
        if is_longest_right and is_wrong[~is_longest].any(1).all():
            yield "only the longest prompt is right, as when left padding is counted as positions"

    def truth_at(self, source: Source) -> Tensor:
        return self._by_prompt(-self._evidence.truth(self._cell, source).token_losses(self.batch, {}))

    def mismatches(self, trainer: Recording | None) -> dict[str, Mismatch]:
        """`trainer` has the logits of a forward pass over the same tokens."""
        found = {"the truth": measure_mismatch(self.sampled, self.truth)}
        shape = self.batch.num_tokens, self._cell.model.traits.vocab_size
        try:
            logits = whole(trainer.pieces(Kind.LOGITS) if trainer else [], shape).values[self.batch.labelled]
        except Malformed:
            return found
        chosen = torch.tensor([label for document in self.batch.documents for label in document.labels])[
            self.batch.labelled
        ]
        scored = logits.gather(-1, chosen[:, None])[:, 0] - logits.logsumexp(-1)
        return found | {"the trainer": measure_mismatch(self.sampled, scored.view_as(self.sampled))}


def measure_mismatch(sampled: Tensor, scored: Tensor) -> Mismatch:
    difference = scored - sampled
    return Mismatch(
        mean_abs=difference.abs().mean().item(),
        max_abs=difference.abs().max().item(),
        mean_exp_abs=difference.abs().exp().mean().item(),
        kl=(difference.expm1() - difference).mean().item(),
    )


def note_what_was_not_crossed(evidence: Evidence, rollout: Rollout) -> None:
    longest = max(map(len, rollout.request.prompts)) + rollout.request.new_tokens
    if (window := min(filter(None, evidence.traits.windows), default=0)) >= longest:
        evidence.not_witnessed(f"the cache beyond the window of {window} tokens", "new_tokens= is too small")
