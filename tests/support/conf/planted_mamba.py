"""A port of Mamba that splits the mixer's stacked weights over tp as it would any other matrix."""

import torch
from megatron.core import parallel_state

from runners.backends.megatron.engine import MegatronEngine


class SplitsMixerAsOne(MegatronEngine):
    @torch.no_grad()
    def _load_weights(self):
        super()._load_weights()
        for layer in self.modules[0].decoder.layers:
            if hasattr(layer, "mixer"):
                whole = self.setup.source.read(f"model.layers.{layer.layer_number - 1}.mixer.in_proj.weight")
                parts = whole.chunk(self.setup.layout.tp)
                layer.mixer.in_proj.weight.copy_(parts[parallel_state.get_tensor_model_parallel_rank()])
