"""`python -m benchmarks.random_checkpoint SHAPE DIR [DEPTH]`: writes random weights, a file for each tensor.

With a depth, the later blocks' files are listed in the index and left out, as after a partial download.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from matrix.config.files.paths import CONF
from matrix.config.files.yaml_file import load_yaml
from runners.models.checkpoint.files import INDEX
from runners.models.hf.config import build_empty, parse_config
from runners.models.miniature.weights import revealing_weights

# How each differs from Qwen2-7B.
SHAPES = {
    "qwen2-7b": {},
    "qwen2.5-1.5b": {
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
}


def main(shape: str, folder: Path, depth: int | None) -> None:
    fields = load_yaml(CONF / "model" / "qwen2-7b.yaml")["config"] | SHAPES[shape]
    config = parse_config(fields, None, False)
    config.save_pretrained(folder)
    sizes = {name: weight.numel() for name, weight in build_empty(config).named_parameters()}
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(sizes)}
    written = parse_config(fields | ({"num_hidden_layers": depth} if depth else {}), None, False)
    for name, weight in revealing_weights(build_empty(written), seed=0):
        save_file({name: weight}, folder / files[name], metadata={"format": "pt"})
    total_size = sum(sizes.values()) * torch.bfloat16.itemsize
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": files}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else None)
