"""The `megatron_te` backend: Transformer Engine's layer spec, with context parallelism."""

from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from runners.backends.megatron.engine import MegatronEngine
from runners.backends.megatron.settings.idle import TRANSFORMER_ENGINE
from runners.backends.megatron.spec import TransformerEngineSpec
from runners.models.batch import Batch, Microbatch


class TransformerEngine(MegatronEngine):
    spec = TransformerEngineSpec
    _layer_spec = TRANSFORMER_ENGINE

    def _block_spec(self, config: TransformerConfig, vp_stage: int | None, edits: tuple[str, ...]) -> Any:
        return get_gpt_decoder_block_spec(config, True, config.normalization, vp_stage=vp_stage)

    def _attention_mask(self, microbatch: Microbatch) -> None:
        """Its attention is causal by itself, and the spec allows no input that needs more."""

    def microbatches(self, batch: Batch, multiple_of: int = 1) -> list[Microbatch]:
        layout = self.setup.layout
        if layout.cp == 1:
            return super().microbatches(batch, multiple_of)
        rank = parallel_state.get_context_parallel_rank()
        return [whole.balanced_shard(rank, layout.cp) for whole in super().microbatches(batch, 2 * layout.cp)]
