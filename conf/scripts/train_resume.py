"""A plain loop with dropout that saves all it needs to resume, and its model for use. zero3 is FSDP2."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from chats import tokenized
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
parser.add_argument("--zero", type=int, default=0, choices=[0, 3])
parser.add_argument("--resume", type=Path)
args = parser.parse_args()

dtype, has_gpu = getattr(torch, args.dtype), torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu")
generator = torch.cuda if has_gpu else torch
rank, num_ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if num_ranks > 1:
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
tokenizer = AutoTokenizer.from_pretrained(args.model)
plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attention_dropout=0.1)
model = plain.to(device).train()
if args.zero:
    for module in [*model.model.layers, model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32))
elif num_ranks > 1:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 16)
rows, collate = tokenized(tokenizer)[rank::num_ranks], DataCollatorForSeq2Seq(tokenizer)
unseen = [rows[index] for index in torch.randperm(len(rows))]


def shared_state():
    weights, moments = states.get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments}


def save(folder):
    dcp.save(shared_state(), checkpoint_id=folder)
    own = {"schedule": schedule.state_dict(), "unseen": unseen, "random": generator.get_rng_state()}
    torch.save(own, folder / f"rank{rank}.pt")
    whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = states.get_model_state_dict(model, options=whole)
    if rank == 0:
        plain.save_pretrained("trained", state_dict=weights)


if args.resume:
    dcp.load(shared := shared_state(), checkpoint_id=args.resume)
    states.set_state_dict(
        model, optimizer, model_state_dict=shared["weights"], optim_state_dict=shared["moments"]
    )
    own = torch.load(args.resume / f"rank{rank}.pt")
    schedule.load_state_dict(own["schedule"])
    unseen = own["unseen"]
    generator.set_rng_state(own["random"])

while len(unseen) >= 8:
    batch, unseen = collate(unseen[:8]).to(device), unseen[8:]
    num_labels = (batch["labels"][:, 1:] != -100).sum()
    if num_ranks > 1:
        dist.all_reduce(num_labels)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32 and not args.zero):
        loss = model(**batch, use_cache=False, num_items_in_batch=num_labels).loss
    # The ranks' gradients are averaged, and the count is already that of all ranks.
    (loss * num_ranks).backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if schedule.last_epoch % 2 == 0:
        save(Path("latest"))
