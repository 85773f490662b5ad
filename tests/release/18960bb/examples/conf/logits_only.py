"""The smallest backend. Its other checks are `unsupported`."""

from transformers import AutoModelForCausalLM

from runners.backends.protocol import Setup
from runners.models.batch import Batch
from runners.observe.sink import Sink


class LogitsOnly:
    def __init__(self, setup: Setup) -> None:
        self.device = setup.device
        self.model = AutoModelForCausalLM.from_pretrained(setup.hf_folder, dtype=setup.dtype).to(setup.device)

    def forward(self, batch: Batch, sink: Sink) -> None:
        for microbatch in batch.microbatches():
            rows = microbatch.to(self.device)
            output = self.model(
                rows.input_ids,
                attention_mask=rows.attention_mask,
                position_ids=rows.position_ids,
                use_cache=False,
            )
            sink.logits(output.logits, rows.tokens)  # `tokens` says where each position belongs
