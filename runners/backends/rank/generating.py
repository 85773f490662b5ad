"""Has an engine generate, and refuses an answer that cannot be judged."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from runners.errors import UsageError
from runners.generation import Generation, Request, Rollout
from runners.observe.sink import Sink


def roll_out(engine: Any, request: Request, vocab_size: int, sink: Sink) -> Rollout:
    """Every rank gets the whole answer, whichever ranks the engine gave it on."""
    answers: list[Any] = [list(engine.generate(request, sink) or ())]
    if dist.get_world_size() > 1:
        answers *= dist.get_world_size()
        dist.all_gather_object(answers, answers[0])
    first, *others = [answer for answer in answers if answer] or [[]]
    _require_whole(first, request, vocab_size)
    if any([one.tokens for one in other] != [one.tokens for one in first] for other in others):
        raise UsageError(
            "The ranks generated different tokens. They must sample alike, or only one must answer."
        )
    return Rollout(request=request, generations=first)


def _require_whole(answer: Sequence[Generation], request: Request, vocab_size: int) -> None:
    if len(answer) != len(request.prompts):
        raise UsageError(f"the engine answered {len(answer)} of {len(request.prompts)} prompts")
    for number, generation in enumerate(answer, 1):
        count = len(generation.tokens)
        if count != request.new_tokens:
            fault = "truncated" if count < request.new_tokens else "overran"
            raise UsageError(f"the engine {fault} prompt {number}: {count} tokens, not {request.new_tokens}")
        if len(generation.log_probs) != count:
            raise UsageError(
                f"the engine gave {len(generation.log_probs)} log-probabilities for {count} tokens"
            )
        if outside := [token for token in generation.tokens if not 0 <= token < vocab_size]:
            raise UsageError(f"the engine generated the token {outside[0]}, which is not in the vocabulary")
