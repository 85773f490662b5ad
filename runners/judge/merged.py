"""After training with an adapter, the weights that it is merged into must be the truth's merged ones."""

from collections.abc import Mapping

from torch import Tensor

from runners.judge.assemble import Malformed, whole
from runners.judge.compare import Comparer
from runners.judge.compare_parameters import ParameterComparer
from runners.judge.distances import LEAST_SIZE, at_least, parameter_errors
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding
from runners.judge.parameter_floors import ParameterFloor
from runners.judge.split import unexpected_names
from runners.observe.pieces import Kind
from runners.phases import MERGED


def compare_merged(evidence: Evidence, comparer: Comparer, masters: Mapping[str, Tensor]) -> list[Finding]:
    if not evidence.has(MERGED):
        evidence.not_witnessed("the merged export", "the backend gave none")
        return []
    comparison, recording = evidence.comparison, evidence.ranks(MERGED)
    assert comparison.floor
    truth, rounded = (model.merge(masters) for model in (comparison.truth, comparison.floor))
    evidence.release_comparison()
    each = ParameterComparer(comparer, "merged weight")
    for name, expected in truth.items():
        size = max(expected.norm().item(), LEAST_SIZE)
        floor = at_least(parameter_errors(rounded[name], expected, size).typical, comparer.least_floor)
        try:
            values = whole(recording.pieces(Kind.WEIGHT, name), expected.shape, expected).values
            each.add(name, values, expected, size, ParameterFloor(floor))
        except Malformed as problem:
            each.add_problem(name, problem)
    known = {**truth, **evidence.source.buffers}
    return [*each.findings(), *unexpected_names(recording.names(Kind.WEIGHT), known)]
