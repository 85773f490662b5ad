"""With label smoothing, the Trainer of transformers 5.6.0 adds up its microbatches' mean losses.

LLaMA-Factory 0.9.5 allows no later release.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

ROWS = [{"input_ids": [row, 5, 6, 7], "labels": [-100, 5, 6, 7]} for row in range(4)]


def gradient_norm(smoothing, num_microbatches):
    """Of one step on all the rows."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8, num_hidden_layers=1, hidden_size=8, num_attention_heads=1, intermediate_size=8
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=len(ROWS) // num_microbatches,
            gradient_accumulation_steps=num_microbatches,
            label_smoothing_factor=smoothing,
            max_steps=1,
            logging_steps=1,
            use_cpu=True,
            report_to="none",
        )
        trainer = Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=ROWS)
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


plain, smoothed = (gradient_norm(smoothing, 4) / gradient_norm(smoothing, 1) for smoothing in (0.0, 0.1))
print(
    f"gradient of 4 microbatches over that of 1: right: 1.000  plain: {plain:.3f}  smoothed: {smoothed:.3f}"
)
