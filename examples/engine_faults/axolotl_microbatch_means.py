"""Axolotl's trainer averages the microbatches' mean losses, so a short one's labels weigh too much."""

import os
import tempfile

os.environ.update(AXOLOTL_DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

import torch
from axolotl.core.trainers.base import AxolotlTrainer
from axolotl.core.training_args import AxolotlTrainingArguments
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 16}
IDS = torch.arange(20).view(2, 10) % 16
LABELS = IDS.clone()
LABELS[0, :-1] = -100  # one label in the first row, and nine in the second


def gradient(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
    model.zero_grad()
    return found


def error(trainer_class, has_adapter):
    """Of the gradient from two microbatches of one row, against that from one batch of both."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=1, **SIZES))
    if has_adapter:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    model(input_ids=IDS, labels=LABELS).loss.backward()
    whole = gradient(model)
    rows = ({"input_ids": IDS[row, None], "labels": LABELS[row, None]} for row in range(2))
    with tempfile.TemporaryDirectory() as folder:
        arguments = AxolotlTrainingArguments(output_dir=folder, use_cpu=True, gradient_accumulation_steps=2)
        trainer = trainer_class(model=model, args=arguments)
        trainer.current_gradient_accumulation_steps = 2
        microbatches, num_labels = trainer.get_batch_samples(rows, 2, IDS.device)
        for microbatch in microbatches:
            trainer.training_step(model, microbatch, num_labels)
    return ((gradient(model) - whole).norm() / whole.norm()).item()


for name, has_adapter in ("LoRA", True), ("all weights", False):
    axolotl, plain = error(AxolotlTrainer, has_adapter), error(Trainer, has_adapter)
    print(f"gradient's error, {name}: right: 0.000  Axolotl: {axolotl:.3f}  Trainer: {plain:.3f}")
