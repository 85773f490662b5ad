"""In a packed row, the state of a gated delta net crosses from one document to the next."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "head_dim": 8}


@torch.no_grad()
def leak(first_layer):
    """How far the second document's logits are from those that it has alone."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", layer_types=[first_layer, "full_attention"], **SIZES)
    model, ids = AutoModelForCausalLM.from_config(config).eval(), torch.arange(16)[None]
    # By default, the positions are all that DataCollatorWithFlattening says of the documents.
    packed = model(ids, position_ids=ids % 8, use_cache=False).logits[:, 8:]
    return (packed - model(ids[:, 8:], use_cache=False).logits).abs().max().item()


linear, full = leak("linear_attention"), leak("full_attention")
print(f"logits off by: right: 0.000  delta net: {linear:.3f}  attention: {full:.3f}")
