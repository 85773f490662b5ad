"""transformers' Trainer on a multimodal model, with its own processor. It takes the Trainer's flags."""

import argparse
import random

import torch
from chats import conversations
from PIL import Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model")
args, flags = parser.parse_known_args()
(training,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
training.remove_unused_columns = False
training.ddp_find_unused_parameters = True  # a microbatch with no picture leaves the tower out

processor = AutoProcessor.from_pretrained(args.model)
model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
rng = random.Random(0)


def with_pictures(chat):
    """Half of the rows have none."""
    sizes = [(rng.randint(8, 24), rng.randint(8, 24)) for _ in range(rng.choice([0, 0, 1, 2]))]
    pictures = [Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])) for size in sizes]
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": chat[0]["content"]}]
    return {"messages": [{"role": "user", "content": parts}, chat[1]], "images": pictures}


def collate(rows):
    texts = [processor.apply_chat_template(row["messages"]) for row in rows]
    images = [row["images"] for row in rows]
    batch = processor(text=texts, images=images if any(images) else None, padding=True, return_tensors="pt")
    is_ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == model.config.image_token_id)
    return {**batch, "labels": batch["input_ids"].masked_fill(is_ignored, -100)}


Trainer(model, training, collate, [with_pictures(chat) for chat in conversations()]).train()
