"""Compares the forward and backward pass of one step with the reference, and redraws an unlucky floor."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from runners.declared.phases import step_phase
from runners.judge.compare.activations import Comparer
from runners.judge.compare.parameters import compare_gradients
from runners.judge.compare.routing import regrets
from runners.judge.findings import Finding, conclude, failures
from runners.judge.floors.redraws import is_near_miss
from runners.judge.reference.model import Routing
from runners.judge.training.losses import compare_loss
from runners.judge.training.steps import Step, compare_clip
from runners.observe import spill


@dataclass(frozen=True)
class PassFindings:
    of_forward: list[Finding]
    of_gradients: list[Finding]
    of_clip: list[Finding]
    is_finite: bool  # the gradient is

    @property
    def all(self) -> list[Finding]:
        return [*self.of_forward, *self.of_gradients, *self.of_clip]


def compare_pass(
    step: Step, number: int, comparer: Comparer, routing: Routing, biases: Mapping[str, Tensor]
) -> PassFindings:
    """Leaves the step's reference in the comparer."""
    evidence = step.evidence
    inputs = {**step.before, **biases}, step_phase(number), routing, step.traced.batch
    comparer.batch, series = step.traced.batch, dict(comparer.series)
    # Once a floor has proved unsteady, each later one is redrawn. The last also says what a pass could miss.
    if "step" not in evidence.near_misses:
        if number or not step.reports_gradients:
            comparer.reference = evidence.comparison.at(*inputs)
        findings = _compare(step, number, comparer, routing)
        if evidence.num_redraws or not is_near_miss(evidence.cell, first := conclude("step", findings.all)):
            return findings
        evidence.near_misses["step"], comparer.series, comparer.suspects = first, series, {}
    with evidence.comparison.redrawing():
        comparer.reference = evidence.comparison.at(*inputs)
    findings = _compare(step, number, comparer, routing)
    if failures(findings.all):
        evidence.confirmed.add("step")
    return findings


def _compare(step: Step, number: int, comparer: Comparer, routing: Routing) -> PassFindings:
    evidence, phase = step.evidence, step_phase(number)
    of_forward = list(regrets(evidence.cell, comparer.reference, phase, routing))
    of_forward += compare_loss(evidence, comparer, number)
    of_gradients = []
    if step.reports_gradients:
        read = evidence.gradient_reader(step.recording)
        of_gradients = compare_gradients(comparer, phase, read, f"gradient of {phase}")
    is_finite = not failures(of_gradients) or all(map(spill.is_finite, step.gradients.values()))
    of_clip = list(compare_clip(comparer, step, phase)) if is_finite else []
    return PassFindings(of_forward, of_gradients, of_clip, is_finite)
