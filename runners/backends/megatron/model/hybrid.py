"""Megatron's `MambaModel` on local layers. Its own spec for that model is all Transformer Engine's."""

import importlib.util
from dataclasses import replace
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from runners.backends.hooks.triton.packages import allow_mamba_without_extension
from runners.backends.protocol import Setup
from runners.notes import not_tested


def squared_relu(values: Tensor) -> Tensor:
    from megatron.core import activations  # older releases lack the module

    return activations.squared_relu(values)


def hybrid_settings(setup: Setup, num_stages: int) -> dict[str, Any]:
    """Fields of `TransformerConfig`."""
    settings: dict[str, Any] = {}
    if not (setup.device.type == "cuda" and importlib.util.find_spec("causal_conv1d")):
        settings["use_mamba_mem_eff_path"] = False
        path = "Mamba's fused path needs a GPU and causal-conv1d, and was not tested"
        setup.notes.note(not_tested(f"{path}: Megatron's other path ran, with torch's convolution."))
    num_layers = setup.traits.num_layers
    if left_over := num_layers % num_stages:  # `MambaStack` reads no layout of the stages
        settings["pipeline_model_parallel_layout"] = None
        settings["num_layers_in_first_pipeline_stage"] = num_layers // num_stages + left_over
    return settings


def hybrid_model(
    config: TransformerConfig, block: Any, vp_stage: None, mixer_arguments: dict[str, Any], **arguments: Any
) -> nn.Module:
    """Takes GPTModel's arguments. The attention, the MLP and the norms are those of its spec, `block`."""
    allow_mamba_without_extension()
    # They import mamba-ssm, which other models must not need.
    from megatron.core.models.mamba import MambaModel
    from megatron.core.ssm import mamba_block, mamba_layer, mamba_mixer, mlp_layer

    whole = block.layer_specs[0]
    linears = mamba_mixer.MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)
    mamba = mamba_layer.MambaLayerSubmodules(
        norm=ModuleSpec(block.layer_norm, params={"eps": config.layernorm_epsilon}),
        mixer=ModuleSpec(mamba_mixer.MambaMixer, params=mixer_arguments, submodules=linears),
        mamba_bda=get_bias_dropout_add,
    )
    attention = replace(
        whole.submodules, pre_mlp_layernorm=IdentityOp, mlp=IdentityOp, mlp_bda=IdentityFuncOp
    )
    mlp = replace(
        whole.submodules, input_layernorm=IdentityOp, self_attention=IdentityOp, self_attn_bda=IdentityFuncOp
    )
    layers = mamba_block.MambaStackSubmodules(
        mamba_layer=ModuleSpec(mamba_layer.MambaLayer, submodules=mamba),
        attention_layer=replace(whole, submodules=attention),
        mlp_layer=ModuleSpec(mlp_layer.MLPLayer, submodules=mlp),
    )
    mamba_block.TENorm = block.layer_norm  # the stack's final norm is not part of its spec
    return MambaModel(config, ModuleSpec(mamba_block.MambaStack, submodules=layers), **arguments)
