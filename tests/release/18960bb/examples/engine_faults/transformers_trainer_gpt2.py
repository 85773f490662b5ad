"""For GPT-2, the Trainer divides the summed loss by a count that includes each row's first label."""

import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments


def share_of_mean(model_type, **sizes):
    """The Trainer's loss, over the model's own mean loss on the same batch."""
    config = AutoConfig.for_model(
        model_type, num_hidden_layers=1, hidden_size=8, num_attention_heads=1, **sizes
    )
    model, ids = AutoModelForCausalLM.from_config(config).eval(), torch.arange(8).view(2, 4)
    batch = {"input_ids": ids, "labels": ids}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, use_cpu=True))
        _, count = trainer.get_batch_samples(iter([batch]), 1, ids.device)
        return (trainer.compute_loss(model, batch, num_items_in_batch=count) / model(**batch).loss).item()


gpt2, llama = share_of_mean("gpt2"), share_of_mean("llama", intermediate_size=8)
print(f"loss over the mean: right: 1.000  GPT-2: {gpt2:.3f}  Llama: {llama:.3f}")
