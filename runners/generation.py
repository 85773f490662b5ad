"""What an engine is asked to generate, and what it gives back. It imports no torch."""

from pathlib import Path

from runners.base.records import Record


class Request(Record):
    """Sample `new_tokens` after every prompt, in one batch, with no top-k, top-p, penalty or stop token."""

    prompts: tuple[tuple[int, ...], ...]
    new_tokens: int
    seed: int
    # It is not 1, so that log-probabilities that are taken after the temperature show.
    temperature: float = 0.7


class Generation(Record):
    tokens: tuple[int, ...]  # the new ones
    log_probs: tuple[float, ...]  # of each, under the model's own distribution, before the temperature


class Rollout(Record):
    request: Request
    generations: tuple[Generation, ...]  # one for each prompt


def rollout_file(folder: Path, phase: str) -> Path:
    return folder / f"{phase}.rollout.json"
