"""verl's Ulysses patches only flash attention. With sdpa, each rank attends within its part of the row."""

from ranks import run_ranks  # isort: skip

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils.ulysses import set_ulysses_sequence_parallel_group, ulysses_pad_and_slice_inputs

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}


def errors():
    """Of the last rank's logits: against the whole row's, and against those of its part alone."""
    config = AutoConfig.for_model("llama", num_hidden_layers=1, initializer_range=0.5, **SIZES)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    ids = positions = torch.arange(8)[None]
    whole, alone = model(ids).logits[:, 4:], model(ids[:, 4:]).logits
    apply_monkey_patch(model, ulysses_sp_size=2)
    set_ulysses_sequence_parallel_group(dist.group.WORLD)
    own_ids, own_positions, _ = ulysses_pad_and_slice_inputs(ids, positions, sp_size=2)
    logits = model(own_ids, position_ids=own_positions, use_cache=False).logits
    return [(logits - other).abs().max().item() for other in (whole, alone)]


from_whole, from_part = run_ranks(errors, 2)
print(
    f"logits' error at Ulysses 2: right: 0.000  found: {from_whole:.3f}  from its part alone: {from_part:.3f}"
)
