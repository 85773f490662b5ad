"""A model class with a Triton kernel in it. That class is its truth, so both would share the kernel."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn


@triton.jit
def write_scale(scale):
    tl.store(scale, 0.5)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mixer, self.head = nn.Embedding(256, 16), nn.Linear(16, 16), nn.Linear(16, 256)

    def forward(self, tokens):
        scale = torch.empty(1)
        write_scale[(1,)](scale)
        return self.head(self.mixer(self.embedding(tokens)) * scale.item())


model = Model()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(8):
    rows = torch.randint(256, (4, 17))
    F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
