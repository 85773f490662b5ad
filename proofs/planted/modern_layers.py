"""Ports of this year's layers that each miss one trait, on the real GPTModel."""

from collections.abc import Iterator

from torch import nn


def _modules(chunk: nn.Module, ending: str) -> Iterator[nn.Module]:
    return (module for name, module in chunk.named_modules() if name.endswith(ending))


def drop_yarn_scale(chunk: nn.Module) -> None:
    for attention in _modules(chunk, "self_attention"):
        attention.config.yarn_mscale = attention.config.yarn_mscale_all_dim
        attention._yarn_concentration_factor = 1.0  # megatron-core 0.21 has worked it out already


def scale_scores_by_head_size_alone(chunk: nn.Module) -> None:
    for kernel in _modules(chunk, "core_attention"):
        kernel.softmax_scale = (kernel.config.qk_head_dim + kernel.config.qk_pos_emb_head_dim) ** -0.5


def open_shared_expert_gate(chunk: nn.Module) -> None:
    """Only while the expert runs: without the flag, Megatron would not list the gate's weight either."""
    for expert in _modules(chunk, "shared_experts"):
        expert.register_forward_pre_hook(lambda own, _args: setattr(own, "use_shared_expert_gate", False))
        expert.register_forward_hook(lambda own, _args, _output: setattr(own, "use_shared_expert_gate", True))


def drop_sinks(chunk: nn.Module) -> None:
    for softmax in _modules(chunk, "scale_mask_softmax"):
        softmax.register_forward_pre_hook(lambda _module, args: (*args[:2], args[2] - 1e4))


def reverse_convolution(chunk: nn.Module) -> None:
    """As a convolution is defined in mathematics. torch's is a correlation."""
    for net in _modules(chunk, "self_attention"):
        if hasattr(net, "conv1d"):
            net.register_forward_pre_hook(lambda own, _args: _shadow_with_reversed(own.conv1d))
            net.register_forward_hook(lambda own, _args, _output: _unshadow(own.conv1d))


def _shadow_with_reversed(convolution: nn.Module) -> None:
    """megatron-core 0.21 reads the weight without calling its module, so a hook there would not run."""
    vars(convolution)["weight"] = convolution.get_parameter("weight").flip(-1)


def _unshadow(convolution: nn.Module) -> None:
    del vars(convolution)["weight"]
