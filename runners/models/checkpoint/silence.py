"""The job that copies a checkpoint, with the weights of the model's `silenced` modules at zero."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from runners.jobs.specs import SilenceJob
from runners.models.checkpoint.files import weight_files
from runners.models.checkpoint.source import Source

# A trained model without its blocks is sure of one token, whose log-probability is 0 whatever goes wrong.
_SOFTENING = 32


def run(job: SilenceJob) -> None:
    source = Source(job.weights, job.model.traits.parameters, torch.float32)
    prefixes, holds_weights = tuple(f"{name}." for name in job.model.silenced), weight_files(job.weights)
    for file in job.weights.iterdir():
        if file in holds_weights:
            tensors = load_file(file)
            for key, values in tensors.items():
                name = source.piece(key, values).name
                if name.startswith(prefixes):
                    tensors[key] = torch.zeros_like(values)
                elif name.startswith(f"{job.model.traits.anatomy.final_norm}.") and not job.model.miniature:
                    tensors[key] = values / _SOFTENING
            save_file(tensors, job.folder / file.name, metadata={"format": "pt"})
        elif file.suffix in (".json", ".jinja", ".txt", ".model", ".py"):
            shutil.copyfile(file, job.folder / file.name)
