"""A loop with its own loss, on padded rows with unequal numbers of labels. Its flags choose that loss."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rows import documents
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("dtype")
parser.add_argument("--smoothing", type=float, default=0.0)
parser.add_argument("--z", type=float, default=0.0)
parser.add_argument("--z_over", choices=["labels", "tokens", "padding"], default="labels")
parser.add_argument("--entropy", type=float, default=0.0)
parser.add_argument("--mean", choices=["tokens", "microbatches", "undivided"], default="tokens")
args = parser.parse_args()
ACCUMULATION = 4

dist.init_process_group("gloo")
rank, num_ranks, dtype = dist.get_rank(), dist.get_world_size(), getattr(torch, args.dtype)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
collate = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(args.model))
rows = documents()[rank::num_ranks]
batches = [collate(rows[first : first + 2]) for first in range(0, len(rows), 2)]
for batch in batches:
    batch["labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    masks = {"labels": batch["labels"] != -100, "tokens": batch["attention_mask"] == 1}
    batch["z_mask"] = masks.get(args.z_over, torch.ones_like(masks["labels"]))


def counts(batch):
    return torch.stack([(batch["labels"] != -100).sum(), batch["z_mask"].sum()]).float()


for first in range(0, len(batches), ACCUMULATION):
    group = batches[first : first + ACCUMULATION]
    divisors = sum(map(counts, group)) / (ACCUMULATION if args.mean == "undivided" else 1)
    dist.all_reduce(divisors)
    for batch in group:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            logits = model(batch["input_ids"], batch["attention_mask"], use_cache=False).logits.float()
        if args.mean == "microbatches":
            divisors = counts(batch) * ACCUMULATION * num_ranks
        loss = F.cross_entropy(logits.mT, batch["labels"], reduction="sum", label_smoothing=args.smoothing)
        if args.entropy:
            entropies = torch.distributions.Categorical(logits=logits).entropy()
            loss = loss - args.entropy * entropies[batch["labels"] != -100].sum()
        z_loss = args.z * logits.logsumexp(-1)[batch["z_mask"]].square().sum()
        (loss / divisors[0] + z_loss / divisors[1]).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
