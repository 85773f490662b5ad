"""torchtitan: its config is fitted as its Trainer is built, and on a CPU FlexAttention gets a stand-in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.attention.flex_attention import create_block_mask

from runners.backends.script.hosting.as_on_gpus import treat_cpus_as_gpus
from runners.backends.script.hosting.host import Host
from runners.backends.script.models.own_build import repeat_for_truth
from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around, ours
from runners.base.imports import after_import
from runners.models.own.flex import flex_attention
from runners.notes import not_tested

_WITH_DTENSORS = "partial_dtensor"
_NUM_LAYERS, _WIDTH, _NUM_HEADS, _MLP_WIDTH = 4, 64, 4, 160
_DEBUG_WIDTH = 256  # a model that is no wider stays as it is


def prepare(stack: Stack) -> None:
    if stack.host.is_on_cpu:
        _run_on_cpu(stack.host)
    repeat_for_truth(_run_alone)

    @after_import("torchtitan.trainer")
    def hook_trainer(trainer: Any) -> None:
        @around("__init__", trainer.Trainer)
        def fit_config(original: Callable[..., None], made: Any, config: Any) -> None:
            _fit(stack, config)
            original(made, config)


@ours
def _fit(stack: Stack, config: Any) -> None:
    host = stack.host
    config.dump_folder = host.outputs.moved(config.dump_folder, "dump_folder")
    for section in (config.training, config.parallelism, config.dataloader):
        stack.settings.in_object(section)
    if config.parallelism.spmd_backend == "spmd_types":  # its shards are plain tensors, split by hand
        config.parallelism.spmd_backend = _WITH_DTENSORS
        host.note(not_tested(f"torchtitan ran with spmd_backend={_WITH_DTENSORS}, and not with spmd_types."))
    if not (host.is_on_cpu or config.training.disable_cuda_graphs):
        config.training.disable_cuda_graphs = True
        host.note(not_tested("torchtitan ran without CUDA graphs, since a replayed graph calls no hook."))
    spec = config.model_spec
    if host.fit and _can_shrink(spec.model):
        _shrink(spec.model)
        sizes = f"{len(spec.model.layers)} layers of width {_WIDTH}"
        host.note(f"torchtitan asked for {spec.name} {spec.flavor}, and got a miniature of it: {sizes}.")


def _run_on_cpu(host: Host) -> None:
    treat_cpus_as_gpus(host.num_ranks)
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = lambda *_: None

    @after_import("torchtitan.tools.utils")
    def name_the_cpu(utils: Any) -> None:
        utils.device_type = "cpu"  # its `device_module` stays torch.cuda, which is redirected

    @after_import("torchtitan.models.common.attention")
    def replace_flex(attention: Any) -> None:
        attention._compiled_create_block_mask = create_block_mask  # compiling it would take longest of all

        @around("__init__", attention.FlexAttention)
        def use_stand_in(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            attention.FlexAttention._compiled_flex_attn = flex_attention
            host.stand_in("FlexAttention's backward pass", "torch's sdpa with the same mask, in both passes,")

    @after_import("torchtitan.protocols.module")
    def hook_modules(module: Any) -> None:
        around("_init_param", module.Module)(_draw_whole)


def _draw_whole(original: Callable[..., None], module: nn.Module, name: str, parameter: Any) -> None:
    """DTensor gives each shard its own random numbers only on GPUs. Equal shards would hide a mix-up."""
    if not isinstance(parameter, DTensor):
        original(module, name, parameter)
        return
    with torch.no_grad():
        whole = parameter.full_tensor()
        original(module, name, whole)
        parameter.copy_(
            distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
        )


def _run_alone() -> None:
    """In the truth's process, where no Trainer has set these. FlexAttention has no fp64."""
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models.common.attention import FlexAttention

    set_spmd_backend(_WITH_DTENSORS)
    FlexAttention._compiled_flex_attn = flex_attention


def _can_shrink(model: Any) -> bool:
    """Dense decoders can. Each layer's config holds its own sizes, so other kinds need rules of their own."""
    from torchtitan.models.common.attention import GQAttention
    from torchtitan.models.common.feed_forward import FeedForward

    layers = getattr(model, "layers", ())
    kinds = {(type(layer.attention), type(layer.feed_forward), layer.moe is None) for layer in layers}
    return kinds == {(GQAttention.Config, FeedForward.Config, True)} and model.dim > _DEBUG_WIDTH


def _shrink(model: Any) -> None:
    model.layers = model.layers[:_NUM_LAYERS]
    for layer in model.layers:
        _shrink_attention(layer.attention)
        layer.attention_norm.normalized_shape = layer.ffn_norm.normalized_shape = _WIDTH
        _resize(layer.feed_forward.w1, _WIDTH, _MLP_WIDTH)
        _resize(layer.feed_forward.w3, _WIDTH, _MLP_WIDTH)
        _resize(layer.feed_forward.w2, _MLP_WIDTH, _WIDTH)
    model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = _WIDTH
    _resize(model.lm_head, _WIDTH, model.lm_head.out_features)


def _shrink_attention(attention: Any) -> None:
    qkv = attention.qkv_linear
    has_wide_heads = qkv.head_dim * attention.n_heads != attention.dim
    head_width = _WIDTH // _NUM_HEADS * (2 if has_wide_heads else 1)
    has_groups = (attention.n_kv_heads or attention.n_heads) < attention.n_heads
    num_groups = min(attention.n_kv_heads, _NUM_HEADS // 2) if has_groups else _NUM_HEADS
    attention.dim, attention.n_heads, attention.n_kv_heads = _WIDTH, _NUM_HEADS, num_groups
    attention.head_dim = attention.head_dim and head_width
    attention.rope.dim = qkv.head_dim = head_width
    if attention.qk_norm:
        attention.qk_norm.normalized_shape = head_width
    if hasattr(qkv, "wqkv"):
        qkv.n_heads, qkv.n_kv_heads = _NUM_HEADS, num_groups
        _resize(qkv.wqkv, _WIDTH, (_NUM_HEADS + 2 * num_groups) * head_width)
    else:
        _resize(qkv.wq, _WIDTH, _NUM_HEADS * head_width)
        _resize(qkv.wkv, _WIDTH, num_groups * head_width)
    _resize(attention.wo, _NUM_HEADS * head_width, _WIDTH)


def _resize(linear: Any, in_features: int, out_features: int) -> None:
    """Its own initialiser is for its own width, and would leave attention all but uniform."""
    linear.in_features, linear.out_features = in_features, out_features
    linear.param_init = dict.fromkeys(("weight", "bias"), partial(nn.init.normal_, std=in_features**-0.5))
