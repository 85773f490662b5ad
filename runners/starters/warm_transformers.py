"""Imported by a warm parent: saves, loads and runs a tiny model once.

transformers imports modules and compiles patterns on first use, which would cost each forked job a second.
There is no backward pass, since a process that has started autograd's threads cannot fork.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging


def _run_once() -> None:
    logging.disable_progress_bar()  # a bar starts a thread, which makes forking unsafe
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 4}
    with tempfile.TemporaryDirectory(prefix="matrix-") as folder, torch.no_grad():
        AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        optimizer = torch.optim.AdamW(model.parameters())
        # Where there is a GPU, both calls ask whether a CUDA graph is being captured, which initialises CUDA.
        if not torch.cuda.is_available():
            model(torch.zeros(1, 2, dtype=torch.long))
            optimizer.step()


_run_once()
