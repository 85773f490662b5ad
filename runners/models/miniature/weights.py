"""The job that writes a miniature's checkpoint, with weights that reveal faults.

Under Hugging Face's own initialisation biases are 0 and norms are 1, so a port that drops them passes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runners.jobs.specs import MiniatureJob
from runners.models.checkpoint.files import OF_A_VISION_TOWER
from runners.models.checkpoint.pretrained import save_checkpoint
from runners.models.hf.calls import is_norm
from runners.models.hf.config import build_empty, load_config
from runners.models.miniature.quantizing import store_quantized


def run(job: MiniatureJob) -> None:
    model = build_empty(load_config(job.model), job.model.trust_remote_code)
    weights = {name: weight.float() for name, weight in revealing_weights(model, job.seed)}
    save_checkpoint(job.model, weights, job.folder)
    if job.model.quantization:
        store_quantized(job.model, job.folder, job.seed)


def revealing_weights(model: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Random parameters and buffers, rounded to bf16 so that every dtype tests the same model."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        values = _draw(name, owner, parameter.shape, generator)
        path, _, child = name.rpartition(".")[0].rpartition(".")
        values *= _softening(model.get_submodule(path), child) * _damping(model.get_submodule(path), child)
        yield name, (values - 1 if _adds_one(owner, name) else values).bfloat16()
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
        # A tower's positions are added to patches of about 1.
        return (0.5 if OF_A_VISION_TOWER.search(name) else 0.02) * noise
    if name.endswith("bias"):
        return 0.2 * noise
    if name.rpartition(".")[2].startswith("lambda_"):
        return 0.2 * noise  # differential attention takes the exponent of their dot product
    if name.endswith("A_log"):
        return -2 + 0.2 * noise  # a slow decay, so that the state reaches across a whole row
    if len(shape) <= 1 or is_norm(owner):
        return 1 + 0.2 * noise
    if isinstance(owner, nn.Conv2d | nn.Conv3d):
        return noise / shape[1:].numel() ** 0.5
    is_transposed = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
    return noise / shape[-2 if is_transposed else -1] ** 0.5


def _adds_one(owner: nn.Module, name: str) -> bool:
    """Whether this is the weight of a norm that multiplies by 1 + weight, and so passes its input at 0."""
    if not (is_norm(owner) and name.endswith(".weight")):
        return False
    zeros = {key: torch.zeros(parameter.shape) for key, parameter in owner.named_parameters()}
    try:
        return bool(torch.func.functional_call(owner, zeros, torch.rand(1, 1, *owner.weight.shape)).any())
    except (TypeError, ValueError, RuntimeError, AttributeError):  # it needs a gate, or another shape
        return False


def _softening(attention: nn.Module, child: str) -> float:
    """The factor that shrinks the queries of an attention which scales its scores by more than is usual.

    With random weights its softmax would be so sharp that rounding would swamp any fault.
    """
    scaling = getattr(attention, "scaling", None)
    head_size = getattr(attention, "head_dim", None)
    is_last = child == ("q_norm" if hasattr(attention, "q_norm") else "q_proj")
    if not (is_last and isinstance(scaling, float) and head_size and scaling * head_size**0.5 > 2):
        return 1.0
    return 1 / (scaling * head_size**0.5)


def _damping(mixer: nn.Module, child: str) -> float:
    """The factor that shrinks a delta net's values until its output norm's epsilon counts, and its output.

    Otherwise that norm blows up a head whose query and key are nearly orthogonal. The rounding of one token
    then outweighs that of all others, and no floor predicts it.

    Mamba-2's scan multiplies three outputs of its convolution. At full size, one update makes it so
    sensitive to rounding that bf16 could not be judged.
    """
    if type(mixer).__name__.endswith("Mamba2Mixer"):
        return 1 / 4 if child == "conv1d" else 1.0
    is_delta_net = "DeltaNet" in type(mixer).__name__
    return {"conv1d": 1 / 16, "out_proj": 1 / 8}.get(child, 1.0) if is_delta_net else 1.0
