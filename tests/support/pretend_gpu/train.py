"""A short loop for GPUs, with the habits that its flags name."""

import argparse
import os

import gpu_habits
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--backend", default="nccl")
parser.add_argument("--tf32", action="store_true")
parser.add_argument("--count-on-host", action="store_true")
args = parser.parse_args()

torch.backends.cuda.matmul.allow_tf32 = args.tf32
dist.init_process_group(args.backend)
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
model.lm_head.weight.register_hook(gpu_habits.see_gradient)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    tokens = torch.randint(1, 250, (8, 17)).to(device)
    model(tokens, labels=tokens).loss.backward()
    if args.count_on_host:
        dist.all_reduce(torch.tensor([tokens.numel()]))
    optimizer.step()
    optimizer.zero_grad()
