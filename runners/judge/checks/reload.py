"""The `reload` check.

Its reference starts from the cell's own trained weights, exported as a Hugging Face checkpoint. So the
export is tested, and a fault in training does not count against the checkpoint.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from runners.jobs import NO_CLIP
from runners.judge.assemble import Malformed
from runners.judge.compare import Comparer
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, failures
from runners.judge.model import Routing
from runners.judge.reference import Comparison, Reference, open_source
from runners.judge.routing import read_routing, regrets, same_routing
from runners.judge.split import SplitCheck
from runners.models.save import save_checkpoint
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.phases import CONTINUED, FIRST_STEP, FORWARD, INITIAL, TRAINED
from runners.result import CheckResult


def judge(evidence: Evidence) -> CheckResult:
    return _Reload(evidence).judge()


class _Reload:
    def __init__(self, evidence: Evidence) -> None:
        assert evidence.job.reload
        self.evidence, self.plan = evidence, evidence.job.reload
        self.cell = evidence.cell.but(steps=1)
        self.export = evidence.job.ranks / "export"
        self.saved: dict[str, Tensor] = {}

    def reloaded(self, phase: str) -> Recording:
        return Recording.open(self.evidence.job.reloaded, phase, self.plan.layout.num_ranks)

    def judge(self) -> CheckResult:
        findings = list(self._compare_weights())
        if not failures(findings):
            findings += self._compare_behaviour()
        into = f"reloaded into {self.plan.layout.name}"
        return conclude("reload", [replace(each, what=f"{into}: {each.what}") for each in findings])

    def _compare_weights(self) -> Iterator[Finding]:
        evidence, loaded = self.evidence, self.reloaded(INITIAL)
        split = SplitCheck(evidence.traits, self.plan.layout)
        for name in evidence.source.shapes:
            try:
                saved = evidence.parameter(evidence.ranks(TRAINED), Kind.WEIGHT, name)
                restored = evidence.parameter(loaded, Kind.WEIGHT, name, saved.values)
            except Malformed as problem:
                yield broken(name, problem)
                continue
            self.saved[name] = saved.values.to(evidence.source.dtype)
            if not saved.values.isfinite().all():
                yield broken(name, "training had already made the weight NaN or infinite")
            elif saved.conflict:
                yield broken(name, "ranks {} and {} saved different values".format(*saved.conflict.ranks))
            largest = (restored.values - saved.values).abs().max().item()
            what = (
                "is still NaN"
                if restored.values.isnan().any()
                else f"differs from the saved one by up to {largest:.3g}"
            )
            yield Finding(name, f"the weight {what}", largest, max_abs=largest)
            yield from split.parameter(name, loaded.pieces(Kind.WEIGHT, name), int(restored.copies.max()))
        yield from split.stages()

    def _compare_behaviour(self) -> Iterator[Finding]:
        evidence = self.evidence
        save_checkpoint(self.cell.model, self.saved, self.export)
        recordings = {FORWARD: self.reloaded(FORWARD), FIRST_STEP: self.reloaded(CONTINUED)}
        follow = {}
        for phase, recording in recordings.items():
            follow[phase], problems = read_routing(self.cell, recording, evidence.batch.num_tokens)
            yield from problems
        comparison = self._comparison(with_floor=True)
        for name, opened in comparison.truth.parameters.items():
            largest = (opened.detach().cpu() - self.saved[name]).abs().max().item()
            yield Finding(name, "the weight changed in the exported checkpoint", largest, max_abs=largest)
        reference = comparison.run(follow, self._clip)
        del comparison
        comparer = evidence.comparer("reload", reference)
        logits = recordings[FORWARD].pieces(Kind.LOGITS)
        yield from comparer.by_token(
            evidence.traits.anatomy.head, (FORWARD, Kind.LOGITS, ""), logits, self.plan.layout.tp
        )
        for phase, routing in follow.items():
            yield from failures(regrets(self.cell, reference, phase, routing))
        yield from self._compare_step(comparer, recordings[FIRST_STEP], follow[FIRST_STEP])

    @property
    def _clip(self) -> float:
        return self.evidence.shared.clip if self.plan.restores_optimizer else NO_CLIP

    def _comparison(self, with_floor: bool) -> Comparison:
        source = open_source(self.cell, self.export)
        return Comparison(self.cell, source, self.evidence.job.device, self.evidence.batch, with_floor)

    def _compare_step(self, comparer: Comparer, reloaded: Recording, routing: Routing) -> list[Finding]:
        evidence = self.evidence

        def start(name: str) -> Tensor:
            if self.plan.restores_optimizer:
                return evidence.parameter(evidence.ranks(TRAINED), Kind.MASTER, name).values
            return self.saved[name].double()

        def update(name: str, expected: Tensor) -> Tensor:
            before = start(name)
            return evidence.parameter(reloaded, Kind.MASTER, name, before + expected).values - before

        def uninterrupted(name: str) -> Tensor:
            return evidence.parameter(evidence.ranks(CONTINUED), Kind.MASTER, name).values - start(name)

        if not self.plan.restores_optimizer:
            return comparer.parameters(TRAINED, Kind.UPDATE, update)
        return comparer.parameters(
            TRAINED, Kind.UPDATE, update, uninterrupted, self._cost_of_flips(comparer.reference, routing)
        )

    def _cost_of_flips(self, reference: Reference, routing: Routing) -> dict[str, float]:
        """Each parameter's extra floor when the reloaded and uninterrupted runs chose different experts.

        Two layouts can break near ties differently. The extra floor is the relative difference between the
        truth's updates under the two routings.
        """
        theirs, _ = read_routing(self.cell, self.evidence.ranks(CONTINUED), self.evidence.batch.num_tokens)
        if not theirs or not routing or same_routing(theirs, routing):
            return {}
        other = self._comparison(with_floor=False).run({FIRST_STEP: theirs}, self._clip)
        costs = {}
        for name in self.saved:
            one, two = (each.tensor(TRAINED, Kind.UPDATE, name) for each in (reference, other))
            costs[name] = ((one - two).norm() / one.norm().clamp(min=1e-150)).item()
        return costs
