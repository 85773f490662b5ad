"""The `sync` check: a sampler that has served the old weights gets the trained ones, update after update."""

from collections.abc import Iterator
from dataclasses import replace

from runners.declared.phases import DECODE, FORWARD, synced_phase
from runners.declared.runs import RESCORE, SAMPLER
from runners.generation import ADAPTER_FILE, Rollout, adapter_folder
from runners.judge.evidence import Evidence
from runners.judge.findings import Finding, broken, conclude, explained, failures
from runners.judge.generation.handover import trained_weights
from runners.judge.generation.mismatches import mismatches
from runners.judge.generation.rollouts import Scoring, note_what_was_not_crossed
from runners.judge.generation.stale import find_stale
from runners.judge.witness.setup import dtype_contradictions
from runners.models.checkpoint.source import Source, open_source
from runners.models.hf.adapters import read_adapter
from runners.notes import not_tested
from runners.observe.pieces import Kind
from runners.observe.recording import Recording
from runners.result import Cause, CheckResult, Status


def judge(evidence: Evidence) -> CheckResult:
    for update in range(evidence.cell.updates):
        if findings := trained_weights(evidence.cell, evidence.source, evidence.trace, update)[1]:
            return conclude("sync", _at_update(evidence, update, findings), first=True)
    evidence.release_comparison()
    return _Sync(evidence).judge()


class _Sync:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.cell, self.trace = evidence, evidence.cell, evidence.traces[SAMPLER]
        self.form = self.cell.backend.log_probs or "raw"  # the trainer's
        # The truth never merges an adapter, whatever the sampler got.
        self.judged = self.cell.sampler_cell.but(model=self.cell.model)

    def judge(self) -> CheckResult:
        evidence, findings, before = self.evidence, [], self.evidence.source
        note_what_was_not_crossed(evidence, self.trace.rollout(DECODE))
        for update in range(self.cell.updates):
            rollout, recording = (
                self.trace.rollout(synced_phase(update)),
                self.trace.open(synced_phase(update)),
            )
            scoring = Scoring(evidence, self.judged, self._source(update), rollout, recording, self.form)
            found, comparer = scoring.compare("sync")
            if stale := failures(_weights(recording)):
                return conclude("sync", _at_update(evidence, update, stale), comparer.series, first=True)
            if failures(found):
                found = self._with_cause(found, scoring, before, rollout, recording)
            elif unflushed := _unflushed(rollout):  # it may change too few tokens to show in 16 bits
                found = [broken("the prefix cache", unflushed)]
            elif not scoring.can_tell_from(evidence.truth(self.judged, before)):
                evidence.not_witnessed(f"update {update + 1}", "it changed the model too little to show")
            findings += _at_update(evidence, update, found)
            if failures(findings):
                return conclude("sync", findings, comparer.series).but(
                    mismatches=mismatches(scoring, None, "raw")
                )
            before = scoring.source
        works = [("the sampler", work) for work in self.trace.product_counts(DECODE)]
        findings += [*dtype_contradictions(evidence, works, " in its sampler"), *self._other_form(scoring)]
        result, rescored = conclude("sync", findings, comparer.series), evidence.traces[RESCORE]
        if result.status is Status.PASS and (too_weak := self._too_weak(scoring)):
            return too_weak
        if self.cell.model.adapter and self.cell.backend.export:
            text = f"sync took the adapter of {self.cell.backend.in_notes} itself, and not from its `export`."
            evidence.notes.append(not_tested(text))
        trainer = rescored.open(FORWARD) if rescored.has(FORWARD) else None
        return result.but(mismatches=mismatches(scoring, trainer, self.form))

    def _source(self, update: int) -> Source:
        folder = self.trace.first.updates[update]
        if not self.cell.model.adapter:
            return open_source(self.judged, folder)
        adapter = read_adapter(self.cell.model, adapter_folder(folder) / ADAPTER_FILE)
        return open_source(self.judged, self.evidence.source.folder, adapter)

    def _with_cause(
        self, found: list[Finding], scoring: Scoring, before: Source, rollout: Rollout, recording: Recording
    ) -> list[Finding]:
        if not any(finding.cause is Cause.UNEXPLAINED for finding in found):
            return found
        if not self._was_right_at_first():
            return explained(found, "the sampler was wrong before any update too")
        found = [replace(finding, cause=None) for finding in found]
        if scoring.is_explained_by(self.evidence.truth(self.judged, before)):
            return explained(found, "it still serves the old weights")
        if unflushed := _unflushed(rollout):
            return explained(found, unflushed)
        if recording.names(Kind.MISMATCH):
            what = "its weights are the new ones, so a cache has outlived the update, such as a prefix cache"
            return explained(found, what)
        if name := find_stale(scoring, before):
            found = explained(found, "this is stale: its values from before the update explain the sampler's")
            return [replace(finding, where=name) for finding in found]
        return explained(found, "it was right at first, so a stale tensor or a cache has outlived the update")

    def _was_right_at_first(self) -> bool:
        sampler, rollout = self.cell.sampler_cell, self.trace.rollout(DECODE)
        source = open_source(sampler, self.evidence.source.folder)
        first = Scoring(self.evidence, sampler, source, rollout, self.trace.open(DECODE), self.form)
        return first.agrees

    def _other_form(self, scoring: Scoring) -> Iterator[Finding]:
        request, sampler = scoring.request, self.judged.backend
        if sampler.log_probs and scoring.form != request.simplest(sampler.log_probs):
            what = (
                f"{sampler.name} takes them {request.describe(scoring.form)}, though its file says otherwise"
            )
            yield broken("the log-probabilities", what)
        if not self.cell.backend.log_probs and request.simplest("processed") != "raw":
            whose = f"{self.cell.backend.in_notes} has no `log_probs`, so its loss was taken to use them"
            self.evidence.notes.append(not_tested(f"{whose} {request.describe('raw')}."))
        if scoring.form != request.simplest(self.form):
            yield broken(
                "the log-probabilities",
                f"the sampler takes them {request.describe(scoring.form)}, and the trainer "
                f"{request.describe(self.form)}, which biases every importance ratio. If your trainer "
                f"does as the sampler does, give its file `log_probs: {scoring.form}`",
            )

    def _too_weak(self, last: Scoring) -> CheckResult | None:
        if not last.can_tell_from(self.evidence.truth(self.judged, self.evidence.source)):
            reason = "training changed the model so little that a stale sampler would pass; raise lr="
            return CheckResult(check="sync", status=Status.ERROR, reason=reason)
        if last.blindness:
            return CheckResult(check="sync", status=Status.UNJUDGED, reason=last.blindness)
        hits = {generation.num_cached for generation in self.trace.rollout(DECODE).generations}
        if hits == {0}:
            reason = (
                "the sampler reported no hit in its prefix cache, so a stale one would pass. vLLM reports "
                "hits with --enable-prompt-tokens-details. If it has no cache, write `prefix_cache: false`"
            )
            return CheckResult(check="sync", status=Status.UNJUDGED, reason=reason)
        return None


def _unflushed(rollout: Rollout) -> str | None:
    if num_cached := rollout.generations[0].num_cached:
        return f"the prefix cache was not flushed: it gave {num_cached} tokens from before the update"
    return None


def _at_update(evidence: Evidence, update: int, findings: list[Finding]) -> list[Finding]:
    when = f"at update {update + 1} of {evidence.cell.updates}"
    return [replace(finding, what=f"{when}, {finding.what}") for finding in findings]


def _weights(recording: Recording) -> Iterator[Finding]:
    for name in recording.names(Kind.MISMATCH):
        for _, piece in recording.pieces(Kind.MISMATCH, name):
            largest = piece.tensor[(0,) * piece.tensor.ndim].item()
            what = f"the sampler's weight is stale by up to {largest:.3g}"
            yield Finding(name, what, largest, max_abs=largest)
