"""The job that gives a cell's verdicts."""

import importlib
import shutil

from safetensors.torch import save_file

from runners.declared.check_specs import CHECK_SPECS
from runners.declared.phases import FORWARD
from runners.jobs.specs import JudgeJob, Verdicts
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import input_causes
from runners.judge.findings import Finding, conclude
from runners.judge.floors.redraws import NUM_REDRAWS, is_near_miss, second_verdict
from runners.judge.reference.job import floor_key
from runners.judge.scripts.script_loss import HOW_TO_DECLARE
from runners.judge.training.losses import is_first_loss_unexplained
from runners.judge.witness.reach import has_nan_forward, num_positions, num_trained_positions
from runners.judge.witness.setup import contradictions
from runners.models.checkpoint.unused import unused_tensor_notes
from runners.models.hf.config import asks_for_noise
from runners.models.inputs.long_row import LONG_ROW_FILE
from runners.observe.pieces import Kind
from runners.result import CheckResult, DtypeCost, Status

# Jobs are forked from a parent process that has imported this module. Importing the checks here, and not on
# first use, saves each job from importing them again.
_JUDGES = {name: importlib.import_module(spec.judge_module).judge for name, spec in CHECK_SPECS.items()}


def run(job: JudgeJob) -> None:
    evidence = Evidence(job)
    results = tuple(_JUDGES[check](evidence) for check in job.cell.runnable)
    results = _with_redraws(results, evidence)
    results = _with_input_causes(_with_unknown_loss(results, evidence), evidence)
    results = _contradicted(results, contradictions(evidence))
    if job.cell.dump:
        _dump(evidence)
    floor = evidence.shared.floors.get(floor_key(FORWARD, Kind.LOGITS))
    cost = DtypeCost(max_abs=floor.max_abs, mean_abs=floor.mean_abs) if floor else None
    notes = (*evidence.notes, *unused_tensor_notes(job.cell.model.name, evidence.source))
    verdicts = Verdicts(
        checks=results,
        dtype_cost=cost,
        notes=notes,
        num_positions=num_positions(evidence),
        num_trained_positions=num_trained_positions(evidence),
        without_dropout=evidence.training.had_noise or asks_for_noise(job.cell.model),
        has_nan_forward=has_nan_forward(evidence),
        stronger_run=evidence.stronger_run,
    )
    verdicts.write(job.folder / "verdicts.json")


def _with_redraws(results: tuple[CheckResult, ...], evidence: Evidence) -> tuple[CheckResult, ...]:
    """A near miss is judged again, with floors from several runs."""
    # At raised rates, a failure by a little stands only where stale weights explain it.
    if evidence.cell.recipe.is_raised:
        return results
    if not (near := [each for each in results if is_near_miss(evidence.cell, each)]):
        return results
    evidence.release_comparison()
    again = Evidence(evidence.job, NUM_REDRAWS)
    second = {each.check: second_verdict(again.cell, each, _JUDGES[each.check](again)) for each in near}
    evidence.comparers |= again.comparers
    evidence.stronger_run = evidence.stronger_run or again.stronger_run
    evidence.notes += [note for note in again.notes if note not in evidence.notes]
    evidence.notes += [f"In {again.cell.id}, {each.reason}." for each in second.values() if each.first_ratio]
    return tuple(second.get(each.check, each) for each in results)


def _with_unknown_loss(results: tuple[CheckResult, ...], evidence: Evidence) -> tuple[CheckResult, ...]:
    """A wrong loss and an unusual one look alike. A fault behind the logits still fails."""
    why, replaced = evidence.training.unknown_loss, {Status.PASS, Status.UNJUDGED}
    reason = f"matrix does not recognise the script's loss: {why}. {HOW_TO_DECLARE}"
    if not why:
        is_open = (
            evidence.training.is_loss_unseen
            and evidence.cell.num_steps
            and not evidence.cell.objective.function
        )
        if not (is_open and is_first_loss_unexplained(evidence)):
            return results
        replaced = {Status.FAIL}
        reason = (
            "the script's loss is not the truth's mean cross entropy, and it makes no logits that would show "
            "why. If it is another loss, give the backend file a function as its `objective`"
        )
    evidence.stronger_run = None
    return tuple(
        CheckResult(check=result.check, status=Status.UNJUDGED, reason=reason)
        if CHECK_SPECS[result.check].judges_training and result.status in replaced
        else result
        for result in results
    )


def _with_input_causes(results: tuple[CheckResult, ...], evidence: Evidence) -> tuple[CheckResult, ...]:
    def with_causes(result: CheckResult) -> CheckResult:
        causes = input_causes(evidence, CHECK_SPECS[result.check])
        return result.but(reason="; ".join([result.reason, *causes]))

    # `weights` and `replicas` compare bits, which no row can change.
    is_numerical = {
        name: spec.judges_training or spec.last_phase == FORWARD for name, spec in CHECK_SPECS.items()
    }
    return tuple(
        with_causes(each) if each.status is Status.FAIL and is_numerical[each.check] else each
        for each in results
    )


def _contradicted(results: tuple[CheckResult, ...], findings: list[Finding]) -> tuple[CheckResult, ...]:
    """A pass in another layout or dtype is no pass of this cell, unless a check has already said so."""
    if not findings or any(result.reason == findings[0].what for result in results):
        return results
    unrefuted = (Status.PASS, Status.UNJUDGED)
    if not any(result.status in unrefuted for result in results):
        return tuple(each.but(reason=f"{each.reason}; {findings[0].what}") for each in results)
    return tuple(
        conclude(each.check, findings, first=True) if each.status in unrefuted else each for each in results
    )


def _dump(evidence: Evidence) -> None:
    folder = evidence.job.dump
    folder.mkdir(exist_ok=True)
    shutil.copy(evidence.job.reference / "batch.json", folder)
    if evidence.long_row:
        evidence.long_row.write(folder / LONG_ROW_FILE)
    for check, comparer in evidence.comparers.items():
        for where, (values, truth) in comparer.suspects.items():
            tensors = {"cell": values.contiguous(), "truth": truth.contiguous()}
            save_file(tensors, folder / f"{check}.safetensors", metadata={"where": where})
    if (export := evidence.job.ranks / "export").exists():
        shutil.move(export, folder / "export")
