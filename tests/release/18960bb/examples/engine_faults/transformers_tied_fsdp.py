"""Under FSDP2, a tied head whose rows the ranks do not divide runs on a shard that is never updated."""

from ranks import run_ranks  # isort: skip

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig


def largest_logit_after_zeroing(folder):
    """Zeroes the tied weight in place, as an optimizer would change it. Every logit is then 0."""
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
    model.lm_head.register_forward_pre_hook(lambda _head, inputs: inputs[0] + 1)  # else its input is 0 too
    for _ in range(2):
        logits = model(torch.tensor([[1]])).logits
        logits.sum().backward()
        with torch.no_grad():
            model.get_input_embeddings().weight.zero_()
    return logits.abs().max().item()


def with_vocabulary(size):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": size}
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)).save_pretrained(
            folder
        )
        return run_ranks(largest_logit_after_zeroing, 2, folder)


print(f"largest logit: right: 0.000  51 tokens: {with_vocabulary(51):.3f}  50: {with_vocabulary(50):.3f}")
