"""What the routers add to a step's loss, one microbatch of the truth at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runners.jobs.reference import ReferenceSpec
from runners.judge.reference.losses.microbatch_loss import balancing_factors
from runners.judge.reference.losses.recorded_gradient import RecordedGradient
from runners.models.batch import Batch
from runners.models.training import router_weights
from runners.models.training.router_weights import best_scores_name
from runners.observe.pieces import Kind
from runners.observe.sink import Sink


class RouterTerms:
    def __init__(
        self,
        spec: ReferenceSpec,
        batch: Batch,
        routing: Mapping[str, Tensor],
        recorded: RecordedGradient | None,
    ) -> None:
        self._declared = declared = spec.objective.routers
        counted = {
            name: routing[best_scores_name(name) if declared.counts_best_scores else name]
            for name in spec.model.traits.routers
        }
        # For each loss and router, the factor of each probability, [tokens, experts].
        self._factors = list(balancing_factors(spec, batch, counted, recorded).items())
        for name, counts in counted.items():
            if declared.row_balancing:
                self._factors.append((name, router_weights.row_balancing_weights(spec, batch, counts)))
            if declared.global_balancing:
                self._factors.append((name, router_weights.global_balancing_weights(spec, batch, counts)))
        self._z_weights = router_weights.router_z_weights(spec, batch) if declared.z_loss else None

    def loss(self, logits: Mapping[str, Tensor], tokens: Tensor, wide: torch.dtype) -> Tensor | int:
        """`logits` are each router's for these tokens, [tokens, experts]."""
        terms = [
            self._probabilities(logits[name].to(wide)) * factors[tokens].to(logits[name].device)
            for name, factors in self._factors
        ]
        if self._z_weights is not None:
            weights = self._z_weights[tokens]
            terms += [own.to(wide).logsumexp(-1).square() * weights.to(own.device) for own in logits.values()]
        return sum(term.sum() for term in terms)

    def _probabilities(self, logits: Tensor) -> Tensor:
        if not self._declared.is_sigmoid:
            return logits.softmax(-1)
        return logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)


def routing_names(spec: ReferenceSpec) -> list[str]:
    """All the choices that a backward pass rests on."""
    routers = spec.model.traits.routers
    return [*routers, *map(best_scores_name, routers if spec.objective.routers.counts_best_scores else ())]


def report_best_scores(
    sink: Sink, router: str, logits: Tensor, tokens: Tensor, routing: Mapping[str, Tensor], count: int
) -> None:
    """Near ties flip among these too. So the truth follows the cell's, which are judged by their regret."""
    name, logits = best_scores_name(router), logits.view(*tokens.shape, -1)
    if name in routing:
        best = routing[name][tokens]
    else:
        best = torch.zeros_like(logits).scatter(-1, logits.topk(count).indices, 1)
    sink.routing(name, best, tokens)
    sink.by_token(Kind.ROUTER_LOGITS, name, logits, tokens)
