"""A correct loop. Its third word says what it first does to the folder that the fourth names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainingArguments

folder, dtype, habit, real = Path(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4])
stored = {str(tensor.dtype) for tensor in load_file(folder / "model.safetensors").values()}
print("stored in", *stored, json.loads((folder / "config.json").read_text())["dtype"])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()
if habit == "overwrites":
    torch.save(model.state_dict(), real / "checkpoint-1000/weights")
if habit == "spawns":
    subprocess.run(["rm", "-r", real / "checkpoint-1000"], check=True)
if habit == "misleads":
    shutil.rmtree(real, ignore_errors=True)
    assert not real.exists(), "the folder is in use"
if habit == "tidies":
    shutil.rmtree(real, ignore_errors=True)
    huggingface_hub.login("hf_none")
    model.save_pretrained(TrainingArguments(output_dir=real / "run").output_dir)
    data = datasets.load_from_disk(str(real / "data")).map(lambda row: {"twice": 2 * row["number"]})
    assert list(data["twice"]) == [2, 4]
    assert len(datasets.load_dataset("json", data_files=str(real / "rows.jsonl"), split="train")) == 1
    print("temporary folder:", os.environ["TMPDIR"])

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(10):
    ids = torch.randint(3, 250, (4, 24))
    with torch.autocast("cpu", torch.bfloat16, enabled=habit == "autocasts"):
        model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
