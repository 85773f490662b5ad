"""Generation through Megatron's static inference context, which holds its KV cache.

As in Megatron's own static engine, one pass covers as many tokens as the shortest prompt has. The longer
prompts then feed their own next token, where the others feed a sampled one.
"""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor, nn
from transformers import TopKLogitsWarper, TopPLogitsWarper

from runners.backends.protocol import Setup
from runners.generation import Generation, Request
from runners.models.rollouts import token_numbers
from runners.observe.sink import Sink
from runners.observe.taps import Taps


def generate(model: nn.Module, setup: Setup, request: Request, taps: Taps, sink: Sink) -> list[Generation]:
    lengths = [len(prompt) for prompt in request.prompts]
    total = max(lengths) + request.new_tokens
    rows = len(lengths)
    padded = [prompt + (0,) * (total - len(prompt)) for prompt in request.prompts]
    ids = torch.tensor(padded, device=setup.device)  # [rows, total]
    log_probs = torch.zeros(ids.shape, device=setup.device)
    ends = torch.tensor(lengths, device=setup.device)
    context = StaticInferenceContext(rows, total)
    generator = torch.Generator().manual_seed(request.seed)
    model.eval()
    for stop in range(min(lengths), total):
        positions = torch.arange(context.sequence_len_offset, stop).expand(rows, -1)
        with taps.watching(sink, token_numbers(request, positions)):
            logits = _run_stages(model, setup, ids[:, context.sequence_len_offset : stop], positions, context)
        context.sequence_len_offset = stop
        context.enable_decode_mode()
        chosen = torch.zeros(2, rows, dtype=torch.float64, device=setup.device)  # tokens, log-probabilities
        if logits is not None:
            logits = logits[:, -1, : setup.traits.vocab_size].float().cpu()
            sampled = torch.multinomial(_warped(logits, request).softmax(-1), 1, generator=generator)
            chosen.copy_(torch.cat([sampled.double(), logits.log_softmax(-1).gather(-1, sampled)], 1).t())
        if dist.get_world_size() > 1:  # the last rank is on the last stage
            dist.broadcast(chosen, dist.get_world_size() - 1)
        ids[:, stop] = ids[:, stop].where(stop < ends, chosen[0].long())
        log_probs[:, stop] = chosen[1]
    return [
        Generation(tokens=row[first:][: request.new_tokens], log_probs=own[first:][: request.new_tokens])
        for row, own, first in zip(ids.tolist(), log_probs.tolist(), lengths, strict=True)
    ]


def _warped(logits: Tensor, request: Request) -> Tensor:
    logits = logits / request.temperature
    if request.top_k:
        logits = TopKLogitsWarper(request.top_k)(None, logits)
    return TopPLogitsWarper(request.top_p)(None, logits) if request.top_p < 1 else logits


def _run_stages(
    model: nn.Module, setup: Setup, ids: Tensor, positions: Tensor, context: StaticInferenceContext
) -> Tensor | None:
    """Returns the logits on the last stage."""
    if not parallel_state.is_pipeline_first_stage():
        shape = (*reversed(ids.shape), setup.traits.hidden_size)
        hidden = torch.empty(shape, dtype=setup.dtype, device=setup.device)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        get_attr_wrapped_model(model, "set_input_tensor")(hidden)
    output = model(ids, positions.to(ids.device), None, inference_context=context, runtime_gather_output=True)
    if parallel_state.is_pipeline_last_stage():
        return output
    dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None
