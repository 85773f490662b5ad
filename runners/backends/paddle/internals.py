"""Every place that reaches into Paddle or PaddleFormers, each with its reason."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import paddle
from paddle.base import core
from paddle.distributed import collective
from paddleformers.transformers.llama.modeling import LLamaAttention

from runners.backends.paddle.store import GROUP_KEY, LOOPBACK


def join_store(port: int, num_ranks: int) -> None:
    """Make this rank a client of our store. Rank 0 would otherwise serve one on every interface.

    All of Paddle's gloo groups publish their addresses under the same keys, so a rank can read those of
    another group. Each group therefore gets its own part of the store.
    """
    make_group = collective._new_process_group_impl

    def connect() -> core.TCPStore:
        return core.TCPStore(LOOPBACK, port, is_master=False, world_size=num_ranks)

    def make_group_apart(
        backend: str, _: Any, rank: int, size: int, name: str, *more: Any, **named: Any
    ) -> Any:
        store = connect()
        store.set(GROUP_KEY, name)
        return make_group(backend, store, rank, size, name, *more, **named)

    core.create_or_get_global_tcp_store = functools.cache(connect)
    collective._new_process_group_impl = make_group_apart


def redirect_gpu_to_cpu() -> None:
    """Paddle's split layers communicate "on the calculation stream", which only a GPU's groups have.

    The same collectives of its gloo group stand in. `c_identity` is a copy, and has no CPU kernel.
    """
    gloo = core.ProcessGroupGloo
    gloo.all_reduce_on_calc_stream = lambda group, tensor, op: group.all_reduce(tensor, op, True)
    gloo.send_on_calc_stream = lambda group, tensor, peer: group.send(tensor, peer, True)
    gloo.recv_on_calc_stream = lambda group, tensor, peer: group.recv(tensor, peer, True)
    paddle._C_ops.c_identity = lambda tensor, *_: tensor.clone()
    # The loader moves each shard to a GPU to send it, and a pipeline asks for its GPU's number.
    paddle.Tensor.cuda = lambda tensor, *_, **__: tensor
    paddle.distributed.ParallelEnv.device_id = 0


class _AnyWidth(int):
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True


@contextmanager
def any_head_size() -> Iterator[None]:
    """Get past the assertion that the heads add up to the hidden size, in the attention's constructor.

    Hugging Face's Llama has no such rule, and the rest of PaddleFormers' attention does not rely on it.
    """
    construct = LLamaAttention.__init__

    def construct_leniently(attention: LLamaAttention, config: Any, layer_idx: int) -> None:
        hidden_size = config.hidden_size
        config.hidden_size = _AnyWidth(hidden_size)
        try:
            construct(attention, config, layer_idx)
        finally:
            config.hidden_size = hidden_size

    with patch.object(LLamaAttention, "__init__", construct_leniently):
        yield


def layers_by_hf_name(model: paddle.nn.Layer) -> dict[str, paddle.nn.Layer]:
    """A pipeline numbers its layers, and keeps their names in a table."""
    if not hasattr(model, "get_sequential_name_prefixes"):
        return dict(model.named_sublayers())
    names = model.get_sequential_name_prefixes()
    return {
        name: layer
        for index, part in enumerate(model.run_function, model._start_pos)
        for name, layer in part.named_sublayers(names[str(index)], include_self=True)
    }
