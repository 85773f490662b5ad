"""Optimizer classes that a script might bring."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import distribute_tensor


def orthogonalized(matrix):
    wide = (matrix.T if len(matrix) > matrix.shape[1] else matrix).bfloat16()
    wide = wide / (wide.norm() + 1e-7)
    for _ in range(5):
        gram = wide @ wide.T
        wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide
    return wide.T if len(matrix) > matrix.shape[1] else wide


class HandMuon(torch.optim.Optimizer):
    """`way` is how it deals with shards: `dtensor` leaves them to torch, and `alone` is the mistake."""

    def __init__(self, params, lr, way):
        super().__init__(params, {"lr": lr})
        self.way = way
        self.rank, self.num_ranks = (dist.get_rank(), dist.get_world_size()) if way == "in_turn" else (0, 1)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for number, weight in enumerate(group["params"]):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.05)
                if self.way == "alone":
                    weight.to_local().sub_(orthogonalized(momentum.to_local()), alpha=group["lr"])
                elif self.way == "gathers":
                    whole = orthogonalized(momentum.full_tensor()).float()
                    weight.sub_(
                        distribute_tensor(whole, weight.device_mesh, weight.placements), alpha=group["lr"]
                    )
                elif number % self.num_ranks == self.rank:
                    weight.sub_(orthogonalized(momentum), alpha=group["lr"])
                if self.way == "in_turn":
                    dist.broadcast(weight.data, number % self.num_ranks)


class Noisy(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.generator = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                noise = 0.01 * torch.randn(weight.shape, generator=self.generator)
                weight.sub_(weight.grad.sign() + noise, alpha=group["lr"])


class Cautious(torch.optim.AdamW):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad.mul_(weight.grad * self.state[weight].get("exp_avg", weight.grad) >= 0)
        super().step()
