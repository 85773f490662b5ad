"""mbridge's Qwen2 converter under test. It needs `pip install mbridge==0.15.1` and megatron-core 0.16."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mbridge.models.qwen2 import Qwen2Bridge
from megatron.core import ModelParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from torch import Tensor, nn
from transformers import AutoConfig

_FUSED_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


class LocalBridge(Qwen2Bridge):
    """mbridge expects Transformer Engine, and a config from before transformers 5."""

    def _get_transformer_layer_spec(self, vp_stage: int | None = None) -> Any:
        return get_gpt_decoder_block_spec(self.config, False, "RMSNorm")

    def _get_gptmodel_args(self) -> dict[str, Any]:
        self.hf_config.rope_theta = self.hf_config.rope_parameters["rope_theta"]
        return super()._get_gptmodel_args()

    def _weight_name_mapping_mcore_to_hf(self, name: str) -> list[str]:
        for local, fused in _FUSED_NAMES.items():
            name = name.replace(local, fused)
        return super()._weight_name_mapping_mcore_to_hf(name)


def build(hf_folder: Path, parallel: ModelParallelConfig) -> list[nn.Module]:
    bridge = LocalBridge(AutoConfig.from_pretrained(hf_folder), parallel.params_dtype)
    bridge.make_vocab_size_divisible_by = parallel.tensor_model_parallel_size
    bridge.set_extra_args(
        use_cpu_initialization=parallel.use_cpu_initialization,
        sequence_parallel=False,
        masked_softmax_fusion=False,
    )
    chunks = bridge.get_model(str(hf_folder), bf16=False)
    chunks[0].bridge = bridge
    return chunks


def export(chunks: list[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    return chunks[0].bridge.export_weights(chunks)
