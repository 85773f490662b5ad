"""Trains Qwen-VL on packed rows, with positions of its own on three axes. It needs no torchvision."""

import random
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

folder, habit = sys.argv[1:]
model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
tokenizer, processor = AutoTokenizer.from_pretrained(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)
optimizer, rng = torch.optim.AdamW(model.parameters(), 1e-2), random.Random(0)


def document():
    size = 8 * rng.randint(2, 3), 8 * rng.randint(1, 3)
    picture = processor(images=[Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))])
    grid = torch.as_tensor(picture["image_grid_thw"])
    places = "<|image_pad|>" * (int(grid.prod()) // 4)
    ids = tokenizer(f"See <|vision_start|>{places}<|vision_end|> number {rng.random()}", return_tensors="pt")
    ids = ids["input_ids"]
    kinds, in_text = (ids == model.config.image_token_id).int(), torch.arange(ids.shape[1])[None, None]
    axes = model.model.get_rope_index(ids, kinds, grid)[0] if habit != "text" else in_text.repeat(3, 1, 1)
    labels = ids.masked_fill((kinds == 1) | (in_text[0] == 0), -100)
    return ids, labels, torch.cat([in_text, axes]), torch.as_tensor(picture["pixel_values"]), grid


while habit == "no_pictures":
    ids = tokenizer(f"Only the number {rng.random()}", return_tensors="pt")["input_ids"]
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

while True:
    ids, labels, positions, pixels, grids = zip(*(document() for _ in range(3)), strict=True)
    output = model(
        input_ids=torch.cat(ids, -1),
        labels=torch.cat(labels, -1),
        position_ids=torch.cat(positions, -1),
        pixel_values=None if habit == "blind" else torch.cat(pixels),
        image_grid_thw=torch.cat(grids),
        use_cache=False,
    )
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
