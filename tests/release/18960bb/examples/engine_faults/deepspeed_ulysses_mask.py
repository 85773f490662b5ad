"""Ulysses with sdpa drops the mask, so packed documents attend to each other."""

from ranks import run_ranks, start_deepspeed  # isort: skip

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from transformers import LlamaConfig, LlamaForCausalLM


@torch.no_grad()
def error_in_second_document():
    start_deepspeed()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 50}
    model = LlamaForCausalLM(
        LlamaConfig(num_hidden_layers=1, initializer_range=0.2, use_cache=False, **sizes)
    )
    documents = torch.randint(50, (2, 1, 8))
    alone = model(documents[1]).logits
    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=1)
    # One packed row of two documents, of which each rank has one.
    packed = model(documents[dist.get_rank()], position_ids=torch.arange(8)[None]).logits
    return (packed - alone).abs().max().item()


print(f"largest logit error: right: 0.000  found: {run_ranks(error_in_second_document, 2):.3f}")
