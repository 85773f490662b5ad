"""A small decoder of our own, with RoPE and a gated MLP. A pipeline's stage leaves modules out."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEAD_SIZE = 256, 64, 16


def rotated(heads, positions):
    """`heads` is [rows, heads, length, size]."""
    frequencies = 10_000 ** -(torch.arange(0, HEAD_SIZE, 2, device=heads.device) / HEAD_SIZE)
    angles = positions[:, None] * frequencies
    first, second = heads.float().chunk(2, dim=-1)
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.cat(turned, dim=-1).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.query_norm = nn.RMSNorm(HEAD_SIZE, eps=1e-6)

    def forward(self, hidden):
        # Under tp each rank has only some of the heads.
        query, key, value = (
            project(hidden).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query = self.query_norm(query.to(self.query_norm.weight.dtype)).to(key.dtype)
        return self.out(self.mix(query, key, value).transpose(1, 2).flatten(2))

    def mix(self, query, key, value):
        positions = torch.arange(key.shape[2], device=key.device)
        query, key = rotated(query, positions), rotated(key, positions)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH, eps=1e-6), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH, eps=1e-6), Mlp()

    def forward(self, hidden):
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.mlp(self.mlp_norm(hidden))


class Decoder(nn.Module):
    def __init__(self, num_layers=2):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(number): Block() for number in range(num_layers)})
        self.norm, self.head = nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        hidden = self.embedding(tokens) if self.embedding else tokens
        for block in self.blocks.values():
            hidden = block(hidden)
        return self.head(self.norm(hidden)) if self.head else hidden


def batches(seed, num_rows, length=32):
    """Random tokens without end, each batch with the tokens that follow them."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        rows = torch.randint(VOCABULARY, (num_rows, length + 1), generator=generator)
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
