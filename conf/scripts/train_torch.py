"""A plain PyTorch loop, under DDP or FSDP2, that computes its own loss."""

import argparse
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from chats import tokenized
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--zero", type=int, default=0, choices=[0, 3], help="3 is FSDP2")
parser.add_argument("--accumulation", type=int, default=4)
args = parser.parse_args()

dtype, has_gpu = getattr(torch, args.dtype), torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo")
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
if args.zero:
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
rows = tokenized(tokenizer)
collate = DataCollatorForSeq2Seq(tokenizer)
loader = iter(DataLoader(rows, batch_size=2, sampler=DistributedSampler(rows), collate_fn=collate))

while batches := [batch.to(device) for batch in itertools.islice(loader, args.accumulation)]:
    num_labels = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    dist.all_reduce(num_labels)
    for batch in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32 and not args.zero):
            logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        targets = batch["labels"][:, 1:].flatten()
        total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
        # DDP and FSDP2 average the ranks' gradients, and the count is already that of all ranks.
        scaler.scale(total * dist.get_world_size() / num_labels).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
