"""Patches that do what code on a real GPU does."""

import os

import torch


def add_noise(model):
    """The last bit of a gradient varies from run to run, as when threads add in any order."""
    if not torch.are_deterministic_algorithms_enabled():
        generator = torch.Generator().manual_seed(os.getpid())
        ulps = 2**-23 * torch.randint(2, model.model.norm.weight.shape, generator=generator)
        model.model.norm.weight.register_hook(lambda gradient: gradient * (1 + ulps.to(gradient.device)))


def change_a_gradient(model):
    model.lm_head.weight.register_hook(lambda gradient: gradient * (1 + 2**-23))


def change_the_usual_forward_kernel(model):
    if not torch.are_deterministic_algorithms_enabled():
        model.model.layers[0].mlp.register_forward_hook(lambda _mlp, _args, output: output * (1 + 2**-23))


def see_gradient(_gradient):
    """It runs only going backward."""
