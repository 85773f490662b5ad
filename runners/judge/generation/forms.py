"""A sampled token's log-probability at each stage of a sampler, worked out from logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from runners.generation import Form, Sampling
from runners.observe.sink import Sink

_LOGITS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Noise:
    """How far a correct engine's log-probability may be off."""

    usual: float = 0.0
    most: float = 0.0


class Forms(Sink):
    """Takes a pass's logits, and keeps a few numbers for each of the batch's tokens."""

    def __init__(self, sampling: Sampling, labels: Tensor, reported: Tensor, noise: Noise) -> None:
        """`labels` and `reported` are [tokens]: the sampled token, or below 0, and the engine's log p."""
        super().__init__(())
        self._sampling, self._labels, self._reported = sampling, labels, reported
        self._noise = Noise(noise.usual / sampling.temperature, noise.most / sampling.temperature)
        self.values: dict[Form, Tensor] = {
            form: torch.zeros(len(labels), dtype=torch.float64) for form in ("raw", "tempered", "processed")
        }
        self.is_cut_off = torch.zeros(len(labels), dtype=torch.bool)  # top-k or top-p rules the token out

    def logits(self, values: Tensor, tokens: Tensor, first_column: int = 0) -> None:
        is_sampled = (tokens >= 0) & (self._labels[tokens] >= 0)
        rows, size = values[is_sampled.to(values.device)], max(1, _LOGITS_AT_ONCE // values.shape[-1])
        for logits, numbers in zip(rows.split(size), tokens[is_sampled].split(size), strict=True):
            self._reduce(logits.cpu().double(), numbers)

    def _reduce(self, logits: Tensor, tokens: Tensor) -> None:
        chosen = self._labels[tokens, None]
        self.values["raw"][tokens] = logits.log_softmax(-1).gather(-1, chosen)[:, 0]
        log_probs = (logits / self._sampling.temperature).log_softmax(-1)
        own = log_probs.gather(-1, chosen)[:, 0]
        self.values["tempered"][tokens] = self.values["processed"][tokens] = own
        if self._sampling.truncates:
            self._truncate(log_probs.sort(descending=True).values, own, tokens)

    def _truncate(self, ranked: Tensor, own: Tensor, tokens: Tensor) -> None:
        """Noise moves the cut. Of those that it allows, the one nearest to the engine's value counts."""
        masses = ranked.logcumsumexp(-1)  # [tokens, vocabulary]: the log of the mass that each cut keeps
        exact, usual, widest = (
            self._cuts(ranked, masses, noise) for noise in (0.0, self._noise.usual, 2 * self._noise.most)
        )
        # Where few tokens hold the mass, rare noise moves the cut by one token, and log p by much.
        allowed = usual | widest & (exact.roll(1, -1) | exact.roll(-1, -1))
        candidates = own[:, None] - masses
        distances = (candidates - self._reported[tokens, None]).abs().nan_to_num(0.0)
        nearest = distances.masked_fill(~allowed, torch.inf).argmin(-1, keepdim=True)
        self.values["processed"][tokens] = candidates.gather(-1, nearest)[:, 0]
        least_kept = ranked.masked_fill(~widest, torch.inf).amin(-1)
        self.is_cut_off[tokens] = own < least_kept - 2 * self._noise.most

    def _cuts(self, ranked: Tensor, masses: Tensor, noise: float) -> Tensor:
        """[tokens, vocabulary]: whether the token of that rank can be the last one that is kept."""
        ranks, top_p = torch.arange(ranked.shape[1]), self._sampling.top_p
        last = min(self._sampling.top_k or len(ranks), len(ranks)) - 1
        last_tied = (ranked >= ranked[:, last, None] - noise).sum(-1, keepdim=True) - 1
        if top_p == 1:
            return (ranks >= last) & (ranks <= last_tied)
        odds = (1 - top_p) / top_p
        least, most = (-math.log1p(odds * math.exp(min(shift, 700))) for shift in (noise, -noise))

        def between(least_whole: Tensor | float, most_whole: Tensor | float) -> Tensor:
            first = (masses < least + least_whole).sum(-1, keepdim=True).clamp(max=last)
            return (ranks >= first) & (ranks <= (masses < most + most_whole).sum(-1, True).minimum(last_tied))

        # transformers and vLLM take top-p of what top-k has left, and SGLang of the whole distribution.
        return between(masses[:, last, None], masses.gather(-1, last_tied)) | between(0.0, 0.0)
