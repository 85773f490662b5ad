"""The `megatron_te` backend: Transformer Engine's layer spec, with context parallelism."""

from megatron.core import parallel_state

from runners.backends.megatron.engine import MegatronEngine
from runners.backends.megatron.spec import TransformerEngineSpec
from runners.models.batch import Batch, Microbatch


class TransformerEngine(MegatronEngine):
    spec = TransformerEngineSpec
    use_transformer_engine = True

    def microbatches(self, batch: Batch, multiple_of: int = 1) -> list[Microbatch]:
        layout = self.setup.layout
        if layout.cp == 1:
            return super().microbatches(batch, multiple_of)
        rank = parallel_state.get_context_parallel_rank()
        return [whole.balanced_shard(rank, layout.cp) for whole in super().microbatches(batch, 2 * layout.cp)]
