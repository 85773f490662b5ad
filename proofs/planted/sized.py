"""Faults of any size: each makes something larger by the share `size`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def _larger(tensor: Tensor, size: float) -> Tensor:
    return (tensor.double() * (1 + size)).to(tensor.dtype)


def _second_mlp(model: nn.Module) -> nn.Module:
    return [module for name, module in model.named_modules() if name.endswith(".mlp")][1]


def mlp_output(size: float, model: nn.Module) -> None:
    _second_mlp(model).register_forward_hook(lambda _module, _inputs, output: _larger(output, size))


def logits(size: float, model: Any) -> None:
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: _larger(output, size))


def one_gradient(size: float, model: nn.Module) -> None:
    next(_second_mlp(model).parameters()).register_hook(lambda gradient: _larger(gradient, size))


def all_gradients(size: float, model: nn.Module) -> None:
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: _larger(gradient, size))


def one_update(size: float, _model: nn.Module) -> None:
    before: list[Tensor] = []

    def matrix(optimizer: Any) -> Tensor:
        matrices = [held for group in optimizer.param_groups for held in group["params"] if held.ndim == 2]
        return matrices[len(matrices) // 2].data

    def enlarge(optimizer: Any, *_: Any) -> None:
        old = before.pop()
        matrix(optimizer).copy_(old + (1 + size) * (matrix(optimizer) - old))

    register_optimizer_step_pre_hook(lambda optimizer, *_: before.append(matrix(optimizer).double()))
    register_optimizer_step_post_hook(enlarge)


def _scale_setting(name: str, size: float) -> None:
    def by(factor: float) -> Any:
        def scale(optimizer: Any, *_: Any) -> None:
            for group in optimizer.param_groups:
                group[name] *= factor

        return scale

    register_optimizer_step_pre_hook(by(1 + size))
    register_optimizer_step_post_hook(by(1 / (1 + size)))


def learning_rate(size: float, _model: nn.Module) -> None:
    _scale_setting("lr", size)


def weight_decay(size: float, _model: nn.Module) -> None:
    _scale_setting("weight_decay", size)


def loaded_momentum(size: float, _model: nn.Module) -> None:
    load = torch.optim.Optimizer.load_state_dict

    def load_larger(optimizer: Any, state_dict: dict[str, Any]) -> None:
        load(optimizer, state_dict)
        for state in optimizer.state.values():
            state["exp_avg"].mul_(1 + size)

    torch.optim.Optimizer.load_state_dict = load_larger
