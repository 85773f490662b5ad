"""`matrix.check` of a Trainer script on a 7B model's config, against a cold torchrun."""

import json
import random
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

from benchmarks.speed import cold_start
from benchmarks.timing import Figure, time_python
from matrix.config.files.paths import CONF
from runners.models.checkpoint.files import TOKENIZER_FILES

_SCRIPT = """
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq
from transformers import Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("model")
def encode(row):
    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    return {"input_ids": ids, "labels": ids}

rows = load_dataset("json", data_files="chats.jsonl")["train"].map(encode, remove_columns="messages")
model = AutoModelForCausalLM.from_pretrained("model", dtype="float32")
arguments = TrainingArguments("out", bf16=True, per_device_train_batch_size=16, gradient_accumulation_steps=4)
Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows).train()
"""
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The time goes with the vocabulary, which a miniature keeps: that tokenizer's, and Qwen2-7B's own.
_VOCABULARIES = 49_152, 152_064
_WORDS = "the cat runs over a hill and then sleeps while rain falls on green fields".split()  # noqa: SIM905


def trainer_script(scratch: Path) -> Iterator[Figure]:
    baseline = cold_start("trainer", 2)
    for vocab_size in _VOCABULARIES:
        with chdir(_make_project(scratch / f"project{vocab_size}", vocab_size)):
            check, command = ("-m", "matrix.check"), ("--", "torchrun", "--nproc-per-node=8", "train.py")
            time_python((*check, "checks=[weights]", *command), XDG_CACHE_HOME=scratch / "warm")  # fills it
            seconds = time_python((*check, *command), XDG_CACHE_HOME=scratch / "warm")
        text = f"a vocabulary of {vocab_size:,} in {seconds:.0f} s, torchrun {baseline:.1f} s"
        yield Figure(f"{text}: {seconds / baseline:.1f} times (5)", seconds <= 5 * baseline)


def _make_project(folder: Path, vocab_size: int) -> Path:
    snapshot_download(_TOKENIZER, allow_patterns=list(TOKENIZER_FILES), local_dir=folder / "model")
    config = yaml.safe_load((CONF / "model/qwen2-7b.yaml").read_text())["config"]
    (folder / "model/config.json").write_text(json.dumps(config | {"vocab_size": vocab_size}))
    (folder / "train.py").write_text(_SCRIPT)
    draw = random.Random(0)

    def turn(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(_WORDS, k=draw.randint(3, 20)))}

    chats = (json.dumps({"messages": [turn("user"), turn("assistant")]}) for _ in range(500))
    (folder / "chats.jsonl").write_text("\n".join(chats))
    return folder
