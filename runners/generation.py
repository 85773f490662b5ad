"""What an engine is asked to generate, and what it gives back. It imports no torch."""

from pathlib import Path
from typing import Literal

from runners.base.records import Record

SHARED_PREFIX = 136  # tokens of some prompts. A cache is hit only in whole blocks, and vLLM's have up to 128
ADAPTER_FILE = "adapter_model.safetensors"
# Where in the sampler a log-probability is taken: first, after the temperature, or after top-k and top-p too.
Form = Literal["raw", "tempered", "processed"]


class Sampling(Record):
    # It is not 1, so that log-probabilities that are taken after the temperature show.
    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    def simplest(self, form: Form) -> Form:
        """The first form that has the same values under these settings."""
        if form == "processed" and not self.truncates:
            form = "tempered"
        return "raw" if form == "tempered" and self.temperature == 1 else form

    def describe(self, form: Form) -> str:
        """The words that follow "log-probabilities taken"."""
        cuts = [f"top_k={self.top_k}"] if self.top_k else []
        if self.top_p < 1:
            cuts.append(f"top_p={self.top_p:g}")
        temperature = f"the temperature of {self.temperature:g}"
        if form == "processed":
            return f"after {' and '.join([temperature, *cuts])}"
        if form == "tempered":
            return f"after {temperature}" + (f", but before {' and '.join(cuts)}" if cuts else "")
        return f"before {' and '.join([temperature, *cuts])}"


class Request(Sampling):
    """Sample `new_tokens` after every prompt, in one batch, with no penalty or stop token."""

    prompts: tuple[tuple[int, ...], ...]
    new_tokens: int
    seed: int


class Generation(Record):
    tokens: tuple[int, ...]  # the new ones
    log_probs: tuple[float, ...]  # of each
    # The prompt's tokens that came from a prefix cache, if there is one. The first prompt goes ahead of the
    # others, so its own come from an earlier round.
    num_cached: int | None = None


class Rollout(Record):
    request: Request
    generations: tuple[Generation, ...]  # one for each prompt


def rollout_file(folder: Path, phase: str) -> Path:
    return folder / f"{phase}.rollout.json"


def adapter_folder(handover: Path) -> Path:
    """Where an update has its adapter. Beside that is the whole checkpoint, if the sampler gets one."""
    return handover / "adapter"
