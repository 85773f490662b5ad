"""A small model of its own that is built and called in many ways: `own_calls.py HABIT...`."""

import sys

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

habits = set(sys.argv[1:])
VOCABULARY, WIDTH, LENGTH = 40, 32, 48


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden, mask):
        query, key, value = self.qkv(F.rms_norm(hidden.float(), (WIDTH,))).chunk(3, dim=-1)
        if "detaches_late" in habits:
            value = torch.cat([value[:, :40], value[:, 40:].detach()], dim=1)
        return hidden + self.out(
            F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        )


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(LENGTH, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        for table in (self.positions, self.tokens):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, mask):
        hidden = self.positions(torch.arange(ids.shape[1])[None]) + self.tokens(ids)
        for block in self.blocks:
            hidden = torch.utils.checkpoint.checkpoint(block, hidden, mask, use_reentrant=True)
        return hidden


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()

    def forward(self, ids, loss_mask, mask=None, temperature=1.0):
        is_transposed = "sequence_first" in habits
        hidden = self.backbone(ids.T if is_transposed else ids, mask)
        logits = F.linear(hidden, self.backbone.tokens.weight) / temperature
        return logits.transpose(0, 1) if is_transposed else logits


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
if "zero3" in habits:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**5},
    }
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
mask = None
if habits & {"causal_mask", "window", "mask_peeks"}:
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(int("mask_peeks" in habits))
    mask = mask.triu(-4) if "window" in habits else mask

for step in range(20):
    rows = torch.randint(VOCABULARY, (8, LENGTH + 1))
    is_answer = (torch.arange(LENGTH) >= 5).expand(8, -1)
    logits = model(rows[:, :-1], is_answer, mask, temperature=2.0 + step * ("anneals" in habits))
    loss = F.cross_entropy(logits[is_answer], rows[:, 1:][is_answer])
    if "zero3" in habits:
        model.backward(loss)
        model.step()
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
