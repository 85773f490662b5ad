"""A loop under FSDP2 with fp32 masters, whose blocks' linear layers multiply in fp8 through torchao."""

import argparse
import os
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from chats import tokenized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
parser.add_argument("--fp8", default="true", choices=["true", "false"])
parser.add_argument("--recipe", default="tensorwise", help="one of torchao's")
parser.add_argument("--zero", type=int, default=3, choices=[0, 3], help="0 replicates the weights")
args = parser.parse_args()


def takes_fp8(layer, name):
    return name.startswith("model.layers.") and not (layer.in_features % 16 or layer.out_features % 16)


has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo")
num_ranks = dist.get_world_size()
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
if args.fp8 == "true":
    config = replace(Float8LinearConfig.from_recipe_name(args.recipe), pad_inner_dim=True)
    convert_to_float8_training(model, config=config, module_filter_fn=takes_fp8)
sizes = (1, num_ranks) if args.zero else (num_ranks, 1)
mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard"))
policy = MixedPrecisionPolicy(param_dtype=getattr(torch, args.dtype), reduce_dtype=torch.float32)
for module in [*model.model.layers, model]:
    fully_shard(module, mesh=mesh, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
rows = tokenized(tokenizer)
collate = DataCollatorForSeq2Seq(tokenizer)

for batch in DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows), collate_fn=collate):
    batch = batch.to(device)
    targets = batch["labels"][:, 1:].flatten()
    num_labels = (targets != -100).sum()
    dist.all_reduce(num_labels)
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
    # FSDP2 averages the ranks' gradients, and the count is already that of all ranks.
    (total * num_ranks / num_labels).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
