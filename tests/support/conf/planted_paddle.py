"""Patches for the tests of the `paddle` backend."""

import psutil
import torch.distributed as dist


def nudge_mlp(model):
    model.model.layers[2].mlp.register_forward_post_hook(lambda layer, inputs, output: output * 1.005)


def nudge_shard_on_rank_one(model):
    if dist.get_rank() == 1:
        weight = model.model.layers[1].self_attn.o_proj.weight
        weight.set_value(weight * (1 + 2**-20))


def require_loopback(model):
    sockets = psutil.Process().net_connections()
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    if addresses != {"127.0.0.1"}:
        raise RuntimeError(f"this rank listens on {addresses}")
