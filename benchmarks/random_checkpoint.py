"""`python -m benchmarks.random_checkpoint DIR`: writes Qwen2-7B with random weights, a file at a time."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from matrix.config.paths import CONF
from matrix.config.yaml_file import load_yaml
from runners.models.config import build_empty, parse_config
from runners.models.files import INDEX
from runners.models.miniature import revealing_weights


def main(folder: Path) -> None:
    config = parse_config(load_yaml(CONF / "model" / "qwen2-7b.yaml")["config"], None, False)
    config.save_pretrained(folder)
    files, total_size = {}, 0
    for number, (name, weight) in enumerate(revealing_weights(build_empty(config), seed=0)):
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: weight}, folder / files[name], metadata={"format": "pt"})
        total_size += weight.numel() * torch.bfloat16.itemsize
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": files}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
