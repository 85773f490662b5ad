"""A Trainer script that takes the Trainer's flags, and may have its own `compute_loss`."""

import sys

import torch
import torch.nn.functional as F
from rows import documents
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


class IgnoresCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def smoothed_loss(logits, labels, num_items_in_batch, **_):
    total = F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:], reduction="sum", label_smoothing=0.1)
    return total / num_items_in_batch


folder, kind, *flags = sys.argv[1:]
usual = ["--per_device_train_batch_size", "2", "--gradient_accumulation_steps", "4", "--output_dir", "out"]
(training,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses([*usual, *flags])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
if kind == "model_smooths":
    model.loss_function = smoothed_loss
collate = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(folder))
trainer = IgnoresCount if kind == "ignores_count" else Trainer
trainer(model, training, collate, train_dataset=documents()).train()
