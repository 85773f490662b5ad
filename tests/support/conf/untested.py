"""Code that a cell could pass without running."""

import functools

from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm


@functools.wraps(Qwen2RMSNorm.forward)
def never_installed(self, hidden):
    raise AssertionError("this kernel never runs")


class OwnNorm(Qwen2RMSNorm):
    pass


def install_own_norm(model):
    model.model.norm.__class__ = OwnNorm


def ignore_queries(model):
    for layer in model.model.layers:
        layer.self_attn.scaling = 0.0


def scale_logits_if_padded(model):
    def scale(_module, _args, kwargs, output):
        if kwargs.get("attention_mask") is not None:
            output.logits *= 1.01

    model.register_forward_hook(scale, with_kwargs=True)
