"""Stands in for Apex's causal softmax kernel. As its signature shows, it gets no mask."""

import torch


def forward(scores, scale):
    future = torch.ones(scores.shape[1:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores.float() * scale).masked_fill(future, -torch.inf).softmax(-1).to(scores.dtype)


def backward(gradient, probabilities, scale):
    weighted = gradient.float() * probabilities
    return (scale * (weighted - probabilities * weighted.sum(-1, keepdim=True))).to(gradient.dtype)
