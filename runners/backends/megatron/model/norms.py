"""The norms that Megatron has only through Transformer Engine, for its local layer spec."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


class TaggedNorm:
    """Builds torch's own norm, with the `sequence_parallel` attribute set on its parameters.

    Under sequence parallelism, `finalize_model_grads` sums such parameters' gradients over tp.
    """

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> nn.Module:
        norm = cls.norm_class(config)(hidden_size, eps=eps)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    @staticmethod
    def norm_class(config: TransformerConfig) -> Any:
        if not config.layernorm_zero_centered_gamma:
            return getattr(nn, config.normalization)
        assert config.normalization == "RMSNorm", "only RMSNorm takes layernorm_zero_centered_gamma here"
        return _OnePlusWeight


class _OnePlusWeight(nn.RMSNorm):
    def forward(self, values: Tensor) -> Tensor:
        # In 16 bits, 1 + weight would round most of a small weight away.
        normed = F.rms_norm(values.float(), self.normalized_shape, 1 + self.weight.float(), self.eps)
        return normed.type_as(values)


class UncentredNorm(TaggedNorm):
    """The delta net's output norm has a plain weight, though the model's other norms add 1 to theirs."""

    @staticmethod
    def norm_class(config: TransformerConfig) -> Any:
        return nn.RMSNorm


class LatentNorm(TaggedNorm):
    """Hugging Face fixes the epsilon of the latent attention's norms, whatever the config says."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, **_: Any) -> nn.Module:
        return super().__new__(cls, config, hidden_size, 1e-6)


class NormOverHeads(nn.RMSNorm):
    def __init__(self, num_heads: int, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(num_heads * hidden_size, eps)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.flatten(-2)).view(values.shape)


class NormThenAdd(nn.Module):
    """Takes the place of `get_bias_dropout_add`, and normalises a part's output before that adds it."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.norm: Any = TaggedNorm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        def add(output: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> torch.Tensor:
            values, bias = output
            normed = self.norm(values if bias is None else values + bias)
            return get_bias_dropout_add(training, fused)((normed, None), residual, dropout)

        return add
