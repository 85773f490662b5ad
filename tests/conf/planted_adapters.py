"""Faults around adapters and frozen weights."""

import torch


def thaw_embedding(model):
    model.get_input_embeddings().weight.requires_grad_()


def decay_frozen_norm(model):
    """As an optimizer does that decays every weight that it is given."""

    @torch.no_grad()
    def decay(norm, *_):
        norm.weight.mul_(1 - 1e-7)

    model.model.norm.register_full_backward_hook(decay)


def export_without_scale(modules):
    (wrapper,) = modules
    for module in wrapper.modules():
        if isinstance(getattr(module, "scaling", None), dict):
            module.scaling["default"] = 1.0
    return wrapper.merge_and_unload().named_parameters()
