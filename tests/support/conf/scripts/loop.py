"""A plain loop. Each word after the model and the dtype switches one habit or one mistake on."""

import contextlib
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from rows import documents
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
)

folder, dtype, on = sys.argv[1], getattr(torch, sys.argv[2]), set(sys.argv[3:])
ACCUMULATION = 4
print("loop.py has started in", os.getcwd())
if "no_model" in on:
    sys.exit()
dist.init_process_group("nccl")
rank, num_ranks = dist.get_rank(), dist.get_world_size()
is_plain_16 = on & {"no_masters", "own_masters"}
options = {"attention_dropout": 0.3} if "dropout" in on else {}
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype if is_plain_16 else torch.float32, **options)
model.train()
if "exits" in on:
    sys.exit(3)
if "uploads" in on:
    import huggingface_hub

    assert not huggingface_hub.repo_exists("team/model")
    huggingface_hub.create_repo("team/model")
    huggingface_hub.HfApi().upload_folder(repo_id="team/model", folder_path=folder)
    model.push_to_hub("team/model")
    with contextlib.suppress(PermissionError):
        huggingface_hub.create_tag("team/model", tag="best")
if "resizes" in on:
    model.resize_token_embeddings(320)
if "checkpointing" in on:
    model.gradient_checkpointing_enable({"use_reentrant": True})
if "freezes" in on:
    model.model.norm.requires_grad_(False)
if "lora" in on:
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
if "doubles_a" in on:
    for name in filter(lambda name: "lora_A" in name, trained):
        trained[name].register_hook(lambda gradient: 2 * gradient)
masters = [each.detach().float().clone() if "own_masters" in on else each for each in trained.values()]
if "rmsprop" in on:
    optimizer = torch.optim.RMSprop(masters, lr=1e-3)
else:
    optimizer = torch.optim.AdamW(masters[:-1] if "leaves_one_out" in on else masters, lr=1e-4)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 10) if "one_cycle" in on else None
run = torch.compile(model, backend="aot_eager", fullgraph=True) if "compiles" in on else model
tokenizer = AutoTokenizer.from_pretrained(folder)
collate = DataCollatorWithFlattening() if "packs" in on else DataCollatorForSeq2Seq(tokenizer)
rows = documents(16 if "little_data" in on else 96)
rows = rows if "same_data" in on else rows[rank::num_ranks]
batches = (dict(collate(rows[first : first + 2])) for first in range(0, len(rows), 2))

while group := list(itertools.islice(batches, ACCUMULATION)):
    for batch in group:
        if "labels_padding" in on:
            batch["labels"] = batch["input_ids"]
        if "no_mask" in on:
            del batch["attention_mask"]
        if "shifts" in on:
            batch["labels"] = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        if "masks_nothing" in on:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in group)
    dist.all_reduce(count)
    if "clips_early" in on:
        torch.nn.utils.clip_grad_norm_(masters, 0.5)
    for batch in group:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32 and not is_plain_16):
            if "means" in on:
                loss = run(**batch, use_cache=False).loss / (ACCUMULATION * num_ranks)
            else:
                divisor = 1 if "divides_later" in on else count / (ACCUMULATION if "undivided" in on else 1)
                loss = run(**batch, use_cache=False, num_items_in_batch=divisor).loss
        if "zeroes_each" in on:
            model.zero_grad()
        loss.backward()
    if "hangs" in on:
        time.sleep(1000)
    for (name, parameter), master in zip(trained.items(), masters, strict=True):
        if not ("unreduced" in on and "layers.1.mlp.down_proj.lora_B" in name):
            dist.all_reduce(parameter.grad)
        if "divides_later" in on:
            parameter.grad /= count
        if master is not parameter:
            master.grad = parameter.grad.float()
    if "logs_norm" in on:
        print(torch.nn.utils.clip_grad_norm_(masters, 1e9))
    if "clips_early" not in on:
        torch.nn.utils.clip_grad_norm_(masters, 0.5)
    if "never_steps" not in on:
        optimizer.step()
    if schedule:
        schedule.step()
    if "no_zero_grad" not in on:
        model.zero_grad()
    for parameter, master in zip(trained.values(), masters, strict=True):
        parameter.data.copy_(master)
    if "one_step" in on:
        break
