"""Starts Paddle's process groups over gloo, beside torch's."""

import os

import torch.distributed as dist
from paddle.distributed import fleet

from runners.backends.paddle.internals import join_store, redirect_gpu_to_cpu
from runners.backends.paddle.store import LOOPBACK, StoreServer
from runners.layout import Layout


def start_fleet(layout: Layout, num_rows: int) -> None:
    """`num_rows` is the size of a microbatch."""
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
