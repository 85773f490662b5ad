"""Backends whose numbers are right, but which do not run the cell that they are given."""

import torch
from transformers import AutoModelForCausalLM

from runners.backends.protocol import Setup
from runners.models.batch import Batch
from runners.models.hf.calls import forward_inputs
from runners.observe.sink import Sink


class Unsplit:
    layout_parts = ("tp", "pp")

    def __init__(self, setup: Setup) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(setup.hf_folder, dtype=setup.dtype).to(setup.device)

    def forward(self, batch: Batch, sink: Sink) -> None:
        (microbatch,) = batch.microbatches()
        logits = self.model(**forward_inputs(self.model, microbatch.to(self.model.device))).logits
        if torch.distributed.get_rank() == 0:
            sink.logits(logits, microbatch.tokens)


class InFp32(Unsplit):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model.float()
