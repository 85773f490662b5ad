"""The update of a router's bias: after each step, it rises for each expert that got less than its share."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from runners.declared.phases import FIRST_STEP, TRAINED, step_phase
from runners.judge.assemble import Malformed
from runners.judge.compare.routing import read_routing
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken
from runners.observe.pieces import Kind


def router_biases(evidence: Evidence) -> list[dict[str, Tensor]]:
    """Those that move, before each step and after the last, by the cell's own routing in that step."""
    cell, source = evidence.cell, evidence.source
    rate = cell.recipe.router_bias_rate
    router_of = {name: name.rpartition(".")[0] for name in source.buffers if rate}
    biases = [{name: source.read(name) for name in router_of if router_of[name] in evidence.traits.routers}]
    for number in range(cell.num_steps):
        latest = dict(biases[-1])
        if latest:
            recording = evidence.ranks(step_phase(number))
            routing, _ = read_routing(cell, recording, evidence.steps[number].batch.num_tokens)
            for name in latest if routing else ():  # a step reports the routing that cannot be read
                loads = routing[router_of[name]].sum(0)
                latest[name] = latest[name] + torch.sign(loads.mean() - loads).to(latest[name]) * rate
        biases.append(latest)
    return biases


def compare_router_biases(evidence: Evidence, due: Mapping[str, Tensor]) -> Iterator[Finding]:
    """After the last step, and bit by bit."""
    trained, rate = evidence.ranks(TRAINED), evidence.cell.recipe.router_bias_rate
    if not evidence.ranks(FIRST_STEP).names(Kind.ROUTING):
        yield broken(next(iter(due)), "no rank reported the routing that its update follows from")
        return
    for name, bias in due.items():
        try:
            distance = evidence.distance_from_cast(trained, Kind.WEIGHT, name, bias)
        except Malformed as problem:
            yield broken(name, f"after the last step, {problem}")
            continue
        what = (
            f"after the last step, it is {distance / rate:.3g} updates away from what the experts' loads give"
        )
        if not evidence.distance_from_cast(trained, Kind.WEIGHT, name, evidence.source.read(name)):
            what = "the router's bias is never updated"
        yield Finding(name, what, distance, max_abs=distance)
