"""Faults in transformers' dequantizing and in torchao's fp8 layers."""

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


def transpose_block_scales():
    """The loader reads the grid of scales by columns, for the `o_proj` of the second layer alone."""
    convert = Fp8Dequantize.convert

    def transposing(self, tensors, full_layer_name=None, **more):
        if full_layer_name == "model.layers.1.self_attn.o_proj.weight":
            (scales,) = tensors["weight_scale_inv"]
            tensors = {**tensors, "weight_scale_inv": [scales.T.reshape(scales.shape)]}
        return convert(self, tensors, full_layer_name=full_layer_name, **more)

    Fp8Dequantize.convert = transposing


def use_stale_scale(model):
    """One layer casts its input by a fresh scale, and its product undoes that of the call before."""
    from torchao.float8 import float8_linear
    from torchao.float8.float8_training_tensor import GemmInputRole

    layer, cast = (
        model.get_submodule("model.layers.1.mlp.down_proj"),
        float8_linear.hp_tensor_to_float8_dynamic,
    )
    scales = []

    def cast_with_stale_scale(*arguments, **named):
        result = cast(*arguments, **named)
        if named["gemm_input_role"] is GemmInputRole.INPUT:
            scales.append(result._scale)
            result._scale = scales[-2:][0]
        return result

    def use(function):
        return lambda *_: setattr(float8_linear, "hp_tensor_to_float8_dynamic", function)

    layer.register_forward_pre_hook(use(cast_with_stale_scale))
    layer.register_forward_hook(use(cast))


def stay_in_bf16(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = torch.nn.Linear
