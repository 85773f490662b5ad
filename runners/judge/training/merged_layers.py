"""Judges each weight of a merged model by what its layer does with the adapter still beside it.

The logits see only the rows and the experts that the batch reaches, and in 16 bits only a large error.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from runners.cell import Model
from runners.judge.reference.models.fp64 import StayInFloat64
from runners.models.checkpoint.source import Source
from runners.models.hf.adapters import add_adapter
from runners.models.hf.config import EAGER_KERNELS, build_empty, load_config
from runners.models.hf.wrapped_names import plain_parameters
from runners.observe import spill

_NUM_PROBES, _MOST_TOKENS = 32, 8192
_COPY = ".modules_to_save.default."


class UnmergedLayers:
    def __init__(self, model: Model, source: Source, masters: Mapping[str, Tensor]) -> None:
        assert model.adapter
        self._source, self._weight = source, partial(source.with_masters, masters)
        self._model = build_empty(
            load_config(model), model.trust_remote_code, dtype=source.dtype, **EAGER_KERNELS
        ).eval()
        add_adapter(self._model, model.adapter.config)
        plain = {id(tensor): name for name, tensor in plain_parameters(self._model, source.canonical)}
        # By the path that peft gives each parameter, its name in the source.
        self._names = {
            path: plain[id(tensor)] for path, tensor in self._model.named_parameters(remove_duplicate=False)
        }
        self._copies = {path.replace(_COPY, "."): name for path, name in self._names.items() if _COPY in path}

    @torch.no_grad()
    def views(self, merged: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """For each weight: its name, the merged model's values, the truth's, and the floor's.

        They are the weight itself, or an adapted layer's outputs. Other layers are left to the logits.
        """
        from peft.tuners import lora

        for name, values in merged.items():
            if kept := self._copies.get(name) or self._names.get(name):
                expected = self._weight(kept)
                yield name, values, expected, expected
                continue
            path = name.rpartition(".")[0]
            layer = self._model.get_submodule(path)
            if isinstance(layer, lora.Linear | lora.Embedding):
                base = layer.get_base_layer()
                inputs = _probes(layer, values.ndim == 1, self._source.dtype_of(self._source.canonical[name]))
                own = {key: merged[f"{path}.{key}"] for key, _ in base.named_parameters()}
                unmerged = {
                    key: self._weight(self._names[f"{path}.{key}"]) for key, _ in layer.named_parameters()
                }
                outputs, truth = _exact(base, own, inputs), _exact(layer, unmerged, inputs)
                yield name, outputs, truth, functional_call(layer, unmerged, inputs)


def _probes(layer: Any, is_bias: bool, dtype: torch.dtype) -> Tensor:
    """Random inputs, or tokens. An input of zeros gives the bias."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(layer.get_base_layer(), nn.Embedding):
        return torch.randperm(layer.in_features, generator=generator)[:_MOST_TOKENS]
    if is_bias:
        return torch.zeros(1, layer.in_features, dtype=dtype)
    return torch.randn(_NUM_PROBES, layer.in_features, generator=generator).to(dtype)


def _exact(layer: nn.Module, weights: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    wide = {key: spill.keep(weight, torch.float64) for key, weight in weights.items()}
    with StayInFloat64():
        return functional_call(layer, wide, inputs.double() if inputs.is_floating_point() else inputs)
