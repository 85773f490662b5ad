"""Runs PaddleFormers' Llama, and reports its tensors as torch's, under Hugging Face's names."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import paddle
import torch
import torch.distributed as dist
from paddle.distributed import fleet
from torch import Tensor

from runners.backends.paddle.internals import join_store, layers_by_hf_name, redirect_gpu_to_cpu
from runners.backends.paddle.model import load_model
from runners.backends.paddle.spec import PaddleSpec
from runners.backends.paddle.store import LOOPBACK, StoreServer
from runners.backends.protocol import Setup
from runners.errors import UsageError
from runners.layout import Layout
from runners.models.batch import Batch, Microbatch, Row, visible_positions
from runners.observe.pieces import Piece
from runners.observe.sink import Sink


class PaddleEngine:
    spec = PaddleSpec

    def __init__(self, setup: Setup) -> None:
        if name := next(iter(setup.options), None):
            raise UsageError(f"paddle takes no options. Remove {name}, or set it in an after_build patch.")
        self.setup = setup
        self.tp_rank = 0
        paddle.set_device("cpu")
        if setup.device.type != "cpu":
            setup.notes.note(f"{setup.cell.backend.name} ran on the CPU, and only the reference on a GPU.")
        if setup.layout.num_ranks > 1:
            start_fleet(setup.layout, num_rows=len(self._microbatches(setup.batch)[0].tokens))
            self.tp_rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
        self.model = load_model(setup, self.tp_rank)
        self.model.eval()
        setup.after_build(self.model)
        self.modules = [self.model]  # what an `export` function is given
        self.pipeline = fleet.distributed_model(self.model) if setup.layout.pp > 1 else None

    def weights(self, master: bool = False) -> Iterator[Piece]:
        source = self.setup.source
        for name, parameter in self.model.state_dict().items():
            values = _to_torch(parameter)
            offset = [0] * parameter.ndim
            if parameter.is_distributed:
                offset[parameter.split_axis] = self.tp_rank * parameter.shape[parameter.split_axis]
            if name.endswith("_proj.weight"):  # Paddle's linear layers are [in, out]
                values = values.T
                offset = offset[::-1]
            elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
                values = values[: self._num_real_tokens(offset[0])]
            yield Piece(source.canonical.get(name, name), values, tuple(offset))

    def forward(self, batch: Batch, sink: Sink) -> None:
        for microbatch in self._microbatches(batch):
            with paddle.no_grad(), self._tapping(sink, microbatch.tokens):
                logits = self._logits(microbatch)
            if logits is not None:
                first = self.tp_rank * logits.shape[-1]
                sink.logits(_to_torch(logits)[..., : self._num_real_tokens(first)], microbatch.tokens, first)

    def _microbatches(self, batch: Batch) -> list[Microbatch]:
        """A pipeline takes one number of rows, so empty ones fill those of another batch up to it."""
        size = -(-len(self.setup.batch.rows) // self.setup.num_microbatches)
        count = -(-len(batch.rows) // size)
        empty = [Row(documents=())] * (size * count - len(batch.rows))
        return batch.but(rows=(*batch.rows, *empty)).microbatches(count=count)

    def _num_real_tokens(self, first: int) -> int:
        """How much of the vocabulary lies from `first` on. What a shard has beyond that is padding."""
        return max(0, self.setup.traits.vocab_size - first)

    def _logits(self, microbatch: Microbatch) -> paddle.Tensor | None:
        """None on all stages but the last."""
        # A pipeline makes no causal mask of its own, so every layout is given the whole mask.
        inputs = microbatch.input_ids, visible_positions(microbatch.position_ids), microbatch.position_ids
        ids, mask, positions = (paddle.to_tensor(tensor.numpy()) for tensor in inputs)
        if self.pipeline is None:
            return self.model(ids, attention_mask=mask, position_ids=positions, return_dict=True).logits
        (output,) = self.pipeline.eval_batch([(ids, mask, positions), ids], compute_loss=False)
        return output if self.pipeline.is_pipeline_last_stage() else None

    def _tapping(self, sink: Sink, tokens: Tensor) -> ExitStack:
        layers = layers_by_hf_name(self.model)
        hooks = ExitStack()
        names = {name: name for name in self.setup.traits.tapped_modules if name in layers}
        for ours, hf_name in (names | self.setup.user_taps(layers)).items():

            def report(_layer: paddle.nn.Layer, _inputs: Any, output: Any, name: str = hf_name) -> None:
                sink.layer(name, _to_torch(output[0] if isinstance(output, tuple) else output), tokens)

            hooks.callback(layers[ours].register_forward_post_hook(report).remove)
        return hooks


def _to_torch(tensor: paddle.Tensor) -> Tensor:
    return torch.from_numpy(tensor.numpy())


def start_fleet(layout: Layout, num_rows: int) -> None:
    """Start Paddle's process groups over gloo, beside torch's. `num_rows` is the size of a microbatch."""
    rank = dist.get_rank()
    ports = [StoreServer().server_address[1] if rank == 0 else 0]
    dist.broadcast_object_list(ports)
    # Paddle requires an endpoint for each rank, but with gloo it connects to none of them.
    endpoint = f"{LOOPBACK}:{ports[0]}"
    os.environ.update(
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(layout.num_ranks),
        PADDLE_CURRENT_ENDPOINT=endpoint,
        PADDLE_TRAINER_ENDPOINTS=",".join([endpoint] * layout.num_ranks),
    )
    join_store(ports[0], layout.num_ranks)
    redirect_gpu_to_cpu()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": layout.tp, "pp_degree": layout.pp}
    # Gloo cannot send a part of a tensor from each tp rank.
    strategy.pipeline_configs = {"micro_batch_size": num_rows, "enable_partial_send_recv": False}
    strategy.pipeline_configs = {"p2p_cache_shape": False}  # batches differ in length
    fleet.init(is_collective=True, strategy=strategy)
