"""The `reload` check.

A script is compared with its own uninterrupted run.

An engine's reference starts from the cell's own trained weights, exported as a Hugging Face checkpoint. So
the export is tested, and a fault in training does not count against the checkpoint. A trained adapter or
prediction head is laid over that export.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from runners.declared import phases
from runners.declared.runs import RELOAD
from runners.judge.assemble import Malformed
from runners.judge.compare.routing import read_routing, regrets
from runners.judge.compare.split import SplitCheck
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.judge.reference.tensors import Reference
from runners.judge.training.reloading.resumed import fresh_step, resumed_steps
from runners.judge.training.reloading.saved_for_use import saved_model_findings
from runners.judge.training.reloading.script_resume import CannotShow, resume_findings
from runners.judge.training.steps import Step
from runners.models.checkpoint.pretrained import save_checkpoint
from runners.models.checkpoint.source import open_source
from runners.observe import spill
from runners.observe.pieces import Kind
from runners.result import CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    return _judge_script(evidence) if evidence.trace.chose_its_tokens else _Reload(evidence).judge()


def _judge_script(evidence: Evidence) -> CheckResult:
    saved = list(saved_model_findings(evidence))
    try:
        resumed = resume_findings(evidence)
    except CannotShow as reason:
        if not failures(saved):
            return CheckResult(check="reload", status=Status.UNJUDGED, reason=str(reason))
        resumed = []
    return conclude("reload", resumed + saved, first=True)


class _Reload:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.trace = evidence.traces[RELOAD]
        self.layout = self.trace.layout
        self.cell = evidence.cell.but(layout=self.layout)
        self.export = evidence.job.folder / "export"
        self.saved: dict[str, Tensor] = {}

    def judge(self) -> CheckResult:
        findings = list(self._compare_weights())
        if not failures(findings):
            findings += [*self._compare_behaviour(), *self._compare_weights_only()]
        into = f"reloaded into {self.layout.name}: "
        # What contradicts this run's layout says nothing of the main run's, so the cause is dropped.
        reworded = [
            replace(one, what=into + one.what, aside=into + one.aside, cause=None) for one in findings
        ]
        return conclude("reload", reworded)

    def _compare_weights(self) -> Iterator[Finding]:
        evidence, loaded = self.evidence, self.trace.open(phases.INITIAL)
        split = SplitCheck(evidence.traits, self.layout)
        source, reported = evidence.source, evidence.ranks(phases.TRAINED).names(Kind.WEIGHT)
        self.saved |= {name: source.read(name) for name in source.buffers}
        for name in [*source.shapes, *(name for name in source.buffers if name in reported)]:
            try:
                saved = evidence.parameter(evidence.ranks(phases.TRAINED), Kind.WEIGHT, name)
                restored = evidence.parameter(loaded, Kind.WEIGHT, name, saved.values)
            except Malformed as problem:
                yield broken(name, problem)
                continue
            self.saved[name] = spill.keep(saved.values, source.dtype_of(name))
            if not spill.is_finite(saved.values):
                yield broken(name, "training had already made the weight NaN or infinite")
            elif saved.conflict:
                yield broken(name, "ranks {} and {} saved different values".format(*saved.conflict.ranks))
            largest = spill.largest_difference(restored.values, saved.values)
            what = f"differs from the saved one by up to {largest:.3g}"
            if restored.values.isnan().any():
                what = "is still NaN"
            yield Finding(name, f"the weight {what}", largest, max_abs=largest)
            if name in source.shapes:
                yield from split.parameter(name, loaded.pieces(Kind.WEIGHT, name), int(restored.copies.max()))
        yield from split.stages()

    def _compare_behaviour(self) -> Iterator[Finding]:
        evidence = self.evidence
        save_checkpoint(self.cell.model, self.saved, self.export)
        recordings = {
            phases.FORWARD: self.trace.open(phases.FORWARD),
            phases.FIRST_STEP: self.trace.open(phases.continued_phase(0)),
        }
        follow = {}
        for phase, recording in recordings.items():
            follow[phase], problems = read_routing(self.cell, recording, evidence.batch.num_tokens)
            yield from problems
        evidence.release_comparison()
        # Hugging Face's class saves no prediction head.
        traits = evidence.traits
        in_head = (name for name in self.saved if traits.anatomy.layer_of(name) in traits.prediction_layers)
        adapter = {name: self.saved[name] for name in (*evidence.source.adapter, *in_head)}
        source = open_source(self.cell, self.export, adapter)
        comparison = evidence.compare(self.cell, source, evidence.batch)
        for name in source.shapes:
            largest = spill.largest_difference(comparison.truth.weight(name), self.saved[name])
            yield Finding(name, "the weight changed in the exported checkpoint", largest, max_abs=largest)
        reference = comparison.run(follow)
        del comparison
        comparer = evidence.comparer("reload", reference)
        logits = recordings[phases.FORWARD].pieces(Kind.LOGITS)
        yield from comparer.by_token(
            evidence.traits.anatomy.head, (phases.FORWARD, Kind.LOGITS, ""), logits, self.layout.tp
        )
        for phase, routing in follow.items():
            yield from failures(regrets(self.cell, reference, phase, routing))
        if self.trace.first.reload and self.trace.first.reload.restores_optimizer:
            yield from resumed_steps(evidence, comparer, self.trace, self._reference_for)
        else:
            yield from fresh_step(evidence, comparer, self.trace, self.saved)

    def _reference_for(self, step: Step) -> Reference:
        evidence = self.evidence
        routing, _ = read_routing(self.cell, step.recording, evidence.batch.num_tokens)
        comparison = evidence.compare(self.cell, evidence.source, evidence.batch)
        return comparison.at(step.before, phases.FIRST_STEP, routing)

    def _compare_weights_only(self) -> Iterator[Finding]:
        """Stale masters would overwrite the loaded weights in the next step."""
        if not self.trace.has(phases.WEIGHTS_ONLY, num_ranks=1):
            return
        loaded = self.trace.open(phases.WEIGHTS_ONLY)
        source = self.evidence.source
        names = [(Kind.WEIGHT, name) for name in source.shapes]
        for kind, name in names + [(Kind.MASTER, name) for name in source.trained]:
            try:
                largest = self.evidence.distance_from_cast(loaded, kind, name, self.saved[name])
            except Malformed as problem:
                yield broken(name, problem)
                continue
            what = f"after a load of the weights alone, its {kind} is stale by up to {largest:.3g}"
            yield Finding(name, what, largest, max_abs=largest)
