"""The job that gives a cell's verdicts."""

import importlib
import shutil

from safetensors.torch import save_file

from runners.declared.check_specs import CHECK_SPECS
from runners.declared.phases import FORWARD
from runners.jobs.outputs import BATCH, VERDICTS, Verdicts
from runners.jobs.specs import JudgeJob
from runners.judge.blind_spots import blind_spots
from runners.judge.evidence import Evidence
from runners.judge.explain.causes import input_causes
from runners.judge.findings import Finding, conclude
from runners.judge.floors.redraws import NUM_REDRAWS, is_near_miss, second_verdict
from runners.judge.reference.tensors import floor_key
from runners.judge.witness.reach import has_nan_forward, num_positions, num_trained_positions
from runners.judge.witness.setup import contradictions
from runners.models.checkpoint.source import unused_tensor_notes
from runners.models.hf.config import asks_for_noise
from runners.models.inputs.long_row import LONG_ROW_FILE
from runners.notes import not_tested
from runners.observe.pieces import Kind
from runners.result import CheckResult, DtypeCost, Status

# Jobs are forked from a parent process that has imported this module. Importing the checks here, and not on
# first use, saves each job from importing them again.
_JUDGES = {name: importlib.import_module(spec.judge_module).judge for name, spec in CHECK_SPECS.items()}


def run(job: JudgeJob) -> None:
    evidence = Evidence(job)
    results = tuple(_JUDGES[check](evidence) for check in job.cell.runnable)
    results = _with_redraws(results, evidence)
    for blind_spot in blind_spots(evidence):
        results = tuple(map(blind_spot.apply, results))
        evidence.stronger_run = None  # it would have the same blind spot
    results = tuple(_with_input_causes(result, evidence) for result in results)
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
        without_dropout=evidence.trace.had_noise or asks_for_noise(job.cell.model),
        has_nan_forward=has_nan_forward(evidence),
        stronger_run=evidence.stronger_run,
    )
    verdicts.write(job.folder / VERDICTS)


def _with_redraws(results: tuple[CheckResult, ...], evidence: Evidence) -> tuple[CheckResult, ...]:
    """A near miss is judged again, with floors from several runs."""
    cell, firsts = evidence.cell, evidence.near_misses
    waiting = [one for one in results if is_near_miss(cell, one) and one.check not in evidence.confirmed]
    seconds = {result.check: result for result in results}
    if waiting:
        evidence.release_comparison()
        again = Evidence(evidence.job, NUM_REDRAWS)
        for miss in waiting:
            firsts.setdefault(miss.check, miss)
            seconds[miss.check] = _JUDGES[miss.check](again)
        evidence.comparers |= again.comparers
        evidence.stronger_run = evidence.stronger_run or again.stronger_run
        evidence.notes += [note for note in again.notes if note not in evidence.notes]
    seconds |= {check: second_verdict(cell, first, seconds[check]) for check, first in firsts.items()}
    cleared = [result for result in seconds.values() if result.first_ratio]
    evidence.notes += [not_tested(f"In {cell.id}, {result.reason}.") for result in cleared]
    return tuple(seconds.values())


def _with_input_causes(result: CheckResult, evidence: Evidence) -> CheckResult:
    if result.status is not Status.FAIL or not CHECK_SPECS[result.check].depends_on_rows:
        return result
    return result.but(reason="; ".join([result.reason, *input_causes(evidence, CHECK_SPECS[result.check])]))


def _contradicted(results: tuple[CheckResult, ...], findings: list[Finding]) -> tuple[CheckResult, ...]:
    """Fails the checks that passed, if the ranks ran in another dtype or layout and no check says so."""
    if not findings:
        return results
    first = findings[0]
    if first.cause and any((result.cause, result.where) == (first.cause, first.where) for result in results):
        return results
    unrefuted = (Status.PASS, Status.UNJUDGED)
    if not any(result.status in unrefuted for result in results):
        return tuple(result.but(reason=f"{result.reason}; {first.what}") for result in results)
    return tuple(
        conclude(result.check, findings, first=True) if result.status in unrefuted else result
        for result in results
    )


def _dump(evidence: Evidence) -> None:
    folder = evidence.job.dump
    folder.mkdir(exist_ok=True)
    evidence.batch.write(folder / BATCH)
    if evidence.long_row:
        evidence.long_row.write(folder / LONG_ROW_FILE)
    for check, comparer in evidence.comparers.items():
        for where, (values, truth) in comparer.suspects.items():
            tensors = {"cell": values.double().contiguous(), "truth": truth.contiguous()}
            save_file(tensors, folder / f"{check}.safetensors", metadata={"where": where})
    if (export := evidence.job.folder / "export").exists():
        shutil.move(export, folder / "export")
