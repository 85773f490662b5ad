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
        dist.all_gather_object(answers := [answers[0]] * dist.get_world_size(), answers[0])
    first, *others = [answer for answer in answers if answer] or [[]]
    _require_whole(first, request, vocab_size)
    if any([each.tokens for each in other] != [each.tokens for each in first] for other in others):
        raise UsageError(
            "The ranks generated different tokens. They must sample alike, or only one must answer."
        )
    return Rollout(request=request, generations=first)


def _require_whole(answer: Sequence[Generation], request: Request, vocab_size: int) -> None:
    if len(answer) != len(request.prompts):
        raise UsageError(f"the engine answered {len(answer)} of {len(request.prompts)} prompts")
    for number, each in enumerate(answer, 1):
        if len(each.tokens) != request.new_tokens:
            fault = "truncated" if len(each.tokens) < request.new_tokens else "overran"
            raise UsageError(
                f"the engine {fault} prompt {number}: {len(each.tokens)} tokens, not {request.new_tokens}"
            )
        if len(each.log_probs) != len(each.tokens):
            raise UsageError(
                f"the engine gave {len(each.log_probs)} log-probabilities for {len(each.tokens)} tokens"
            )
        if outside := [token for token in each.tokens if not 0 <= token < vocab_size]:
            raise UsageError(f"the engine generated the token {outside[0]}, which is not in the vocabulary")
