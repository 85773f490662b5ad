"""The `megatron_te` backend: Transformer Engine's layer spec, with context parallelism and fp8."""

import math
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from runners.backends.hooks.engine_products import counting_engine_products
from runners.backends.megatron.engine import MegatronEngine
from runners.backends.megatron.settings.fp8 import fp8_options, token_multiple
from runners.backends.megatron.settings.idle import TRANSFORMER_ENGINE
from runners.backends.megatron.spec import TransformerEngineSpec
from runners.backends.protocol import Setup
from runners.models.batch import Batch, Microbatch
from runners.observe.sink import Sink


class TransformerEngine(MegatronEngine):
    spec = TransformerEngineSpec
    _layer_spec = TRANSFORMER_ENGINE

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.with_options(fp8_options(setup.cell)))

    def forward(self, batch: Batch, sink: Sink) -> None:
        with counting_engine_products(self.setup.cell):
            super().forward(batch, sink)

    def train_step(self, batch: Batch, sink: Sink) -> None:
        with counting_engine_products(self.setup.cell):
            super().train_step(batch, sink)

    def _block_spec(self, config: TransformerConfig, vp_stage: int | None, edits: tuple[str, ...]) -> Any:
        return get_gpt_decoder_block_spec(config, True, config.normalization, vp_stage=vp_stage)

    def _attention_mask(self, microbatch: Microbatch) -> None:
        """Its attention is causal by itself, and the spec allows no input that needs more."""

    def microbatches(self, batch: Batch, multiple_of: int = 1) -> list[Microbatch]:
        layout, for_fp8 = self.setup.layout, token_multiple(self.setup.cell)
        if layout.cp == 1:
            return super().microbatches(batch, math.lcm(multiple_of, for_fp8))
        rank = parallel_state.get_context_parallel_rank()
        wholes = super().microbatches(batch, math.lcm(2, for_fp8) * layout.cp)
        return [whole.balanced_shard(rank, layout.cp) for whole in wholes]
