"""On several devices, litgpt 0.5.13's LoRA trainer recomputes its blocks with new dropout masks."""

import os

import torch
import torch.distributed as dist
from litgpt.finetune.lora import parallelize_fn
from litgpt.lora import GPT, Config, mark_only_lora_as_trainable
from torch.distributed.device_mesh import init_device_mesh


def gradient(dropout, recomputes):
    """`parallelize_fn` is what the trainer applies with `--devices 2` or more, and then always recomputes."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "padded_vocab_size": 16, "n_layer": 2, "n_embd": 32, "n_head": 2}
    model = GPT(Config(**sizes, lora_r=8, lora_query=True, lora_value=True, lora_dropout=dropout))
    mark_only_lora_as_trainable(model)
    parallelize_fn(model, mesh, activation_checkpointing=recomputes)
    model(torch.randint(16, (2, 32))).square().mean().backward()
    return torch.cat([one.grad.full_tensor().flatten() for one in model.parameters() if one.requires_grad])


def error(dropout):
    right = gradient(dropout, recomputes=False)
    return (gradient(dropout, recomputes=True) - right).norm() / right.norm()


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("data_parallel",))
print(
    f"the gradient's error: right: 0.000  no dropout: {error(0.0):.3f}  the default 0.05: {error(0.05):.3f}"
)
