"""The job that gives a cell's verdicts."""

import shutil
from collections.abc import Callable

from safetensors.torch import save_file

from runners.cell import Check
from runners.jobs import FORWARD, JudgeJob, Verdicts
from runners.judge import checks
from runners.judge.evidence import Evidence
from runners.judge.reference import floor_key
from runners.judge.reload import check_reload
from runners.observe.pieces import Kind
from runners.result import CheckResult, DtypeCost

_CHECKS: dict[Check, Callable[[Evidence], CheckResult]] = {
    "weights": checks.check_weights,
    "layers": checks.check_layers,
    "logits": checks.check_logits,
    "loss": checks.check_loss,
    "grads": checks.check_grads,
    "replicas": checks.check_replicas,
    "step": checks.check_step,
    "reload": check_reload,
}


def run(job: JudgeJob) -> None:
    evidence = Evidence(job)
    results = tuple(_CHECKS[check](evidence) for check in job.cell.runnable)
    if job.cell.dump:
        _dump(evidence)
    floor = evidence.shared.floors.get(floor_key(FORWARD, Kind.LOGITS))
    cost = DtypeCost(max_abs=floor.max_abs, mean_abs=floor.mean_abs) if floor else None
    Verdicts(checks=results, dtype_cost=cost).write(job.folder / "verdicts.json")


def _dump(evidence: Evidence) -> None:
    folder = evidence.job.dump
    folder.mkdir(exist_ok=True)
    shutil.copy(evidence.job.reference / "batch.json", folder)
    for check, comparer in evidence.comparers.items():
        for where, (values, truth) in comparer.suspects.items():
            tensors = {"cell": values.contiguous(), "truth": truth.contiguous()}
            save_file(tensors, folder / f"{check}.safetensors", metadata={"where": where})
    if (export := evidence.job.ranks / "export").exists():
        shutil.move(export, folder / "export")
