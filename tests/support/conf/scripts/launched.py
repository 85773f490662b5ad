"""A script as people write them: its checkpoint, data and outputs are in a config file or in its code."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--config", default="sft.yaml")
parser.add_argument("--habit", default="")
parser.add_argument("--dtype", default="bfloat16")
parser.add_argument("--world_size", type=int, default=1)
parser.add_argument("--local_rank", "--local-rank")
parser.add_argument("--hub_token")
parser.add_argument("--prompt")
parser.add_argument("--input_key")
arguments = parser.parse_args()


def train(rank=None):
    config = yaml.safe_load(Path(arguments.config).read_text())
    Path("logs").mkdir(exist_ok=True)
    with open("logs/history.txt", "a") as history:
        history.write("started\n")
    if rank is not None or "RANK" in os.environ:
        dist.init_process_group("nccl")
    rank, num_ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    print("the tokenizer has", len(tokenizer), "tokens, and the prompt is", arguments.prompt)
    if arguments.habit == "from_scratch":
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(config["model"]), dtype=torch.float32
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    model = torch.nn.parallel.DistributedDataParallel(model) if num_ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    lines = Path("data/lines.txt").read_text().splitlines()[rank::num_ranks]
    rows, num_microbatches = config["batch_size"], config["gradient_accumulation_steps"]
    for number, first in enumerate(range(0, len(lines), rows), 1):
        batch = tokenizer(lines[first : first + rows], truncation=True, max_length=24, return_tensors="pt")
        with torch.autocast("cuda", torch.bfloat16, enabled=arguments.dtype == "bfloat16"):
            loss = model(batch["input_ids"], labels=batch["input_ids"]).loss
        (loss if arguments.habit == "undivided" else loss / num_microbatches).backward()
        if number % num_microbatches == 0:
            optimizer.step()
            optimizer.zero_grad()


again = [sys.executable, __file__]
if arguments.habit == "spawn":
    torch.multiprocessing.spawn(train, nprocs=arguments.world_size)
elif arguments.habit == "subprocess":
    subprocess.run(again, check=True)
elif arguments.habit == "system":
    os.system(" ".join(again))
elif arguments.habit == "exec":
    os.execvp("torchrun", ["torchrun", "--nproc-per-node=4", __file__])
elif arguments.habit == "by_hand":
    places = ({"RANK": str(rank), "WORLD_SIZE": "4"} for rank in range(4))
    for worker in [subprocess.Popen(again, env=os.environ | place) for place in places]:
        worker.wait()
else:
    train()
