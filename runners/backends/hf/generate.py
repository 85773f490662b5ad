"""Generation through transformers' own `generate` and its cache."""

from contextlib import ExitStack
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from runners.generation import Generation, Request
from runners.models.rollouts import token_numbers
from runners.observe.sink import Sink
from runners.observe.taps import Taps


def generate(
    model: PreTrainedModel, request: Request, cache: str | None, taps: Taps, sink: Sink
) -> list[Generation]:
    width = max(map(len, request.prompts))
    ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in request.prompts])
    padding = torch.tensor([[width - len(prompt)] for prompt in request.prompts])
    watching = ExitStack()
    num_fed = 0

    def watch_pass(_model: Any, _arguments: Any, options: dict[str, Any]) -> None:
        nonlocal num_fed
        columns = num_fed + torch.arange(options["input_ids"].shape[1])
        num_fed += len(columns)
        watching.close()
        watching.enter_context(taps.watching(sink, token_numbers(request, columns - padding)))

    # A checkpoint's own settings would add penalties and stop tokens.
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=request.temperature,
        top_k=request.top_k or 0,
        top_p=request.top_p,
        max_new_tokens=request.new_tokens,
        pad_token_id=0,
        use_cache=True,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    torch.manual_seed(request.seed)
    mask = (torch.arange(width) >= padding).long()
    with watching, model.register_forward_pre_hook(watch_pass, with_kwargs=True):
        output = model.generate(ids.to(model.device), attention_mask=mask.to(model.device))
    if num_fed != width + request.new_tokens - 1:
        raise RuntimeError(f"`generate` fed the model {num_fed} positions, so it did not keep a cache")
    tokens = output.sequences[:, width:]
    steps = zip(output.logits, tokens.t(), strict=True)
    log_probs = torch.cat(
        [logits.float().log_softmax(-1).gather(-1, chosen[:, None]) for logits, chosen in steps], 1
    )
    return [
        Generation(tokens=row, log_probs=own)
        for row, own in zip(tokens.tolist(), log_probs.tolist(), strict=True)
    ]
