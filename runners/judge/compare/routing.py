"""Mixtures of experts: the truth follows the cell's choice of experts, and that choice is judged apart.

Near ties flip in any two correct runs, and one flip changes a token's output entirely.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from runners.cell import Cell
from runners.judge.assemble import Malformed, whole
from runners.judge.findings import Finding, broken
from runners.judge.floors.distances import LEAST_ROUTER_FLOOR
from runners.judge.reference.model import Routing
from runners.judge.reference.tensors import Reference, floor_key
from runners.models.training.router_weights import best_scores_name
from runners.observe.pieces import Kind
from runners.observe.recording import Recording


def read_routing(cell: Cell, recording: Recording, num_tokens: int) -> tuple[Routing, list[Finding]]:
    """Each router's choices as [tokens, experts], or why they cannot be followed. A backend may give none."""
    if not recording.names(Kind.ROUTING):
        return {}, []
    traits, routing = cell.model.traits, {}
    counted = (
        name for name in map(best_scores_name, traits.routers) if name in recording.names(Kind.ROUTING)
    )
    for name in (*traits.routers, *counted):
        try:
            assembly = whole(recording.pieces(Kind.ROUTING, name), (num_tokens, traits.num_experts))
        except Malformed as problem:
            return {}, [broken(name, f"its routing: {problem}")]
        if assembly.conflict:
            one, other = assembly.conflict.ranks
            return {}, [broken(name, f"ranks {one} and {other} send one token to different experts")]
        counts = assembly.values
        if not (((counts == 0) | (counts == 1)).all() and (counts.sum(-1) == traits.experts_per_token).all()):
            return {}, [broken(name, f"a token does not go to exactly {traits.experts_per_token} experts")]
        routing[name] = counts
    return routing, []


def same_routing(one: Routing, other: Routing) -> bool:
    return all(torch.equal(counts, other[name]) for name, counts in one.items())


def regrets(cell: Cell, reference: Reference, phase: str, routing: Mapping[str, Tensor]) -> Iterator[Finding]:
    """Yield each router's regret: how far the best unchosen expert scores above the worst chosen one."""
    groups_per_token = cell.model.traits.groups_per_token
    for name, counts in routing.items():
        scores, floor = _scores(reference, phase, _ranked_by(reference, phase, name), name)
        chosen = counts.bool()
        choice = "an expert"
        gaps = _gaps(scores, chosen, ~chosen)
        if name in reference.truth[phase].names(Kind.GROUP_SCORES):
            group_scores, group_floor = _scores(reference, phase, Kind.GROUP_SCORES, name)
            # In the units of the experts' scores, so that one floor serves both.
            group_scores = group_scores * (floor / group_floor)
            gaps = _gaps_within_groups(scores, group_scores, chosen, groups_per_token)
            choice = "an expert or a group" if group_scores.shape[1] > 1 else choice
        regret, token = max(0.0, gaps.max().item()), int(gaps.argmax())
        if regret == math.inf:
            yield broken(name, f"token {token} goes to more than {groups_per_token} groups of experts")
            continue
        what = f"token {token} goes to {choice} that scores {regret:.3g} below one passed over"
        yield Finding(name, what, regret, floor, cell.limits.regret, rule="regret")


def _scores(reference: Reference, phase: str, kind: Kind, name: str) -> tuple[Tensor, float]:
    floor = max(reference.floors[floor_key(phase, kind, name)].max_abs, LEAST_ROUTER_FLOOR)
    return reference.tensor(phase, kind, name), floor


def _gaps(scores: Tensor, chosen: Tensor, passed_over: Tensor) -> Tensor:
    best_passed_over = scores.masked_fill(~passed_over, -torch.inf).amax(-1)
    return best_passed_over - scores.masked_fill(~chosen, torch.inf).amin(-1)


def _gaps_within_groups(
    scores: Tensor, group_scores: Tensor, chosen: Tensor, groups_per_token: int
) -> Tensor:
    """Each token's regret under the groups that explain it best, since a router reports only its experts."""
    num_groups = group_scores.shape[1]
    least = torch.full((len(scores),), math.inf, dtype=scores.dtype)
    for groups in itertools.combinations(range(num_groups), min(groups_per_token or num_groups, num_groups)):
        is_open = torch.isin(torch.arange(num_groups), torch.tensor(groups))
        allowed = is_open.repeat_interleave(scores.shape[1] // num_groups)
        gaps = torch.maximum(_gaps(group_scores, is_open, ~is_open), _gaps(scores, chosen, allowed & ~chosen))
        least = torch.minimum(least, gaps.masked_fill((chosen & ~allowed).any(-1), math.inf))
    return least


def _ranked_by(reference: Reference, phase: str, name: str) -> Kind:
    """The logits, unless the router ranks its experts otherwise, as one with a bias does.

    A softmax squeezes the gaps between unlikely experts, so where the logits serve, they show more.
    """
    if name not in reference.truth[phase].names(Kind.ROUTER_SCORES):
        return Kind.ROUTER_LOGITS
    logits = reference.tensor(phase, Kind.ROUTER_LOGITS, name)
    scores = reference.tensor(phase, Kind.ROUTER_SCORES, name)
    agrees = (scores.gather(-1, logits.argsort(-1)).diff() >= 0).all()
    return Kind.ROUTER_LOGITS if agrees else Kind.ROUTER_SCORES
