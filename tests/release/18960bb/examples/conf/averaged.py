"""A whole training backend: data parallelism by hand, with its own spec."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from averaged_spec import AveragedSpec
from torch import Tensor
from transformers import AutoModelForCausalLM

from runners.backends.protocol import Setup
from runners.models.batch import Batch, Microbatch
from runners.observe.pieces import Piece
from runners.observe.sink import Sink


class Averaged:
    spec = AveragedSpec

    def __init__(self, setup: Setup) -> None:
        self.setup, recipe = setup, setup.cell.recipe
        self.model = AutoModelForCausalLM.from_pretrained(setup.hf_folder, config=setup.config).to(
            setup.device
        )
        groups = [
            {"params": [parameter], "weight_decay": recipe.weight_decay if parameter.ndim > 1 else 0.0}
            for parameter in self.model.parameters()
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=recipe.lr, betas=recipe.betas, eps=recipe.eps)

    def _run_own_rows(self, batch: Batch) -> tuple[Microbatch, Tensor]:
        (rows,) = batch.microbatches(dist.get_rank(), self.setup.layout.dp)
        rows = rows.to(self.setup.device)
        return rows, self.model(rows.input_ids, rows.attention_mask, position_ids=rows.position_ids).logits

    def forward(self, batch: Batch, sink: Sink) -> None:
        rows, logits = self._run_own_rows(batch)
        sink.logits(logits, rows.tokens)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        rows, logits = self._run_own_rows(batch)
        losses = F.cross_entropy(logits.transpose(1, 2), rows.labels, reduction="none")
        sink.token_losses(losses, rows.labelled_tokens)
        (loss := losses.sum() / batch.num_labels).backward()
        for tensor in (loss.detach(), *(parameter.grad for parameter in self.model.parameters())):
            dist.all_reduce(tensor)
        sink.loss(loss)
        sink.gradients(Piece(name, parameter.grad) for name, parameter in self.model.named_parameters())
        sink.grad_norm(torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.clip))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self, master: bool = False) -> Iterator[Piece]:
        return (Piece(name, parameter) for name, parameter in self.model.named_parameters())

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            torch.save(self.model.state_dict(), folder / "model.pt")

    def load(self, folder: Path) -> None:
        self.model.load_state_dict(torch.load(folder / "model.pt"))
