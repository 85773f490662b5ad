"""The job that writes a miniature's checkpoint, with weights that reveal faults.

Under Hugging Face's own initialisation biases are 0 and norms are 1, so a port that drops them passes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runners.jobs import MiniatureJob
from runners.models.config import build_empty, load_config
from runners.models.save import save_checkpoint


def run(job: MiniatureJob) -> None:
    model = build_empty(load_config(job.model), job.model.trust_remote_code)
    weights = {name: weight.float() for name, weight in revealing_weights(model, job.seed)}
    save_checkpoint(job.model, weights, job.folder)


def revealing_weights(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Random parameters and buffers, rounded to bf16 so that every dtype tests the same model."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        yield name, _draw(name, owner, parameter.shape, generator).bfloat16()
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point() and not name.endswith("inv_freq"):
            yield name, _draw_buffer(name, buffer, generator)


def _draw_buffer(name: str, default: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(default.shape, generator=generator)
    if name.endswith("bias") and not default.any():
        # As in trained routers, the offset is so large that a cast to bf16 loses much of the difference.
        return 7 + 0.05 * noise
    return (default * (1 + 0.2 * noise) if default.any() else 0.2 * noise).bfloat16()


def _draw(name: str, owner: nn.Module, shape: torch.Size, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator)
    if isinstance(owner, nn.Embedding):
        return 0.02 * noise
    if name.endswith("bias"):
        return 0.2 * noise
    if len(shape) == 1:
        return 1 + 0.2 * noise
    fan_in = shape[0] if isinstance(owner, Conv1D) else shape[-1]
    return noise / fan_in**0.5
