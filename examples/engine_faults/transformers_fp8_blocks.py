"""Block-fp8 is dequantized wrongly if a matrix ends in a smaller block, or if ranks split it within one."""

from ranks import run_ranks  # isort: skip

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

NAME = "model.layers.0.mlp.up_proj.weight"


def save(folder, num_rows):
    """Each block of 128 rows holds ones, and its scale is its number."""
    sizes = {"hidden_size": 128, "intermediate_size": num_rows, "num_attention_heads": 2, "vocab_size": 8}
    config = LlamaConfig(num_hidden_layers=1, **sizes)
    tensors = LlamaForCausalLM(config).state_dict()
    tensors[NAME] = torch.ones(num_rows, 128).to(torch.float8_e4m3fn)
    tensors[f"{NAME}_scale_inv"] = torch.arange(1.0, -(-num_rows // 128) + 1)[:, None]
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128], "dequantize": True}
    config.save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def share_of_wrong_rows(folder, tp):
    split = {"distributed_config": DistributedConfig(tp_size=tp)} if tp > 1 else {}
    try:
        weight = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, **split).get_parameter(NAME)
    except RuntimeError:
        return "raises"
    column = (weight.full_tensor() if tp > 1 else weight)[:, 0]
    return f"{(column != torch.arange(len(column)) // 128 + 1).float().mean():.3f}"


found = []
for num_rows, tp in (384, 1), (192, 1), (576, 1), (384, 2):  # DeepSeek-V3's kv_a_proj_with_mqa has 576
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(save, 1, folder, num_rows)
        found.append(f"{num_rows} rows, tp{tp}: {run_ranks(share_of_wrong_rows, tp, folder, tp)}")
print("rows with another block's scale: right: 0.000", *found, sep="  ")
