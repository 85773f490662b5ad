"""An accelerate loop with SGD and a schedule, under DDP, DeepSpeed or FSDP2."""

import argparse
import itertools

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from chats import tokenized
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--dtype", default="fp32")
parser.add_argument("--zero", type=int, default=0, help="1 and 2 are DeepSpeed's, and 3 is FSDP2")
parser.add_argument("--accumulation", type=int, default=4)
args = parser.parse_args()

plugins = {}
if args.zero == 3:
    plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
elif args.zero:
    plugins["deepspeed_plugin"] = plugin = DeepSpeedPlugin(zero_stage=args.zero, gradient_clipping=1.0)
    plugin.deepspeed_config["zero_optimization"] |= {
        "reduce_bucket_size": 10**7,
        "allgather_bucket_size": 10**7,
    }
accelerator = Accelerator(
    mixed_precision="no" if args.dtype == "fp32" else args.dtype,
    gradient_accumulation_steps=args.accumulation,
    **plugins,
)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
loader = DataLoader(tokenized(tokenizer), batch_size=2, collate_fn=DataCollatorForSeq2Seq(tokenizer))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

stream = iter(loader)
while batches := list(itertools.islice(stream, args.accumulation)):
    num_labels = accelerator.reduce(sum((batch["labels"][:, 1:] != -100).sum() for batch in batches))
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(**batch, num_items_in_batch=num_labels).loss
            # accelerate averages over the microbatches and the ranks, and the count already covers both.
            accelerator.backward(loss * args.accumulation * accelerator.num_processes)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
