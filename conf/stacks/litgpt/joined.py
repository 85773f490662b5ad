"""Pretraining data for litgpt: the tasks' text, joined and cut into rows."""

from pathlib import Path

from litgpt.data import DataModule
from torch.utils.data import DataLoader


class Joined(DataModule):
    def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
        tokens = tokenizer.encode(Path("tasks.jsonl").read_text())
        self.rows, self.batch_size = tokens.unfold(0, max_seq_length + 1, max_seq_length), batch_size

    def train_dataloader(self):
        return DataLoader(self.rows[2:], self.batch_size)

    def val_dataloader(self):
        return DataLoader(self.rows[:2], self.batch_size)
