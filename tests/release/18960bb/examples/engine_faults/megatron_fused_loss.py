"""The fused cross entropy rounds its gradient to bf16, whatever the model's dtype."""

from ranks import run_ranks  # isort: skip

import torch
from megatron_small import build_chunks


def gradient_error(fused):
    (model,) = build_chunks(cross_entropy_loss_fusion=fused)
    logits, labels = torch.randn(8, 1, 50, requires_grad=True), torch.arange(8)[None]
    (found,) = torch.autograd.grad(model.compute_language_model_loss(labels, logits * 1).sum(), logits)
    loss = torch.nn.functional.cross_entropy(logits[:, 0], labels[0], reduction="sum")
    (right,) = torch.autograd.grad(loss, logits)
    return ((found - right).norm() / right.norm()).item()


fused, plain = (run_ranks(gradient_error, 1, flag) for flag in (True, False))
print(f"the fp32 gradient's relative error: right: 0.0000  fused: {fused:.4f}  unfused: {plain:.4f}")
