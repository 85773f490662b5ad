"""The first screen of every report: can I train on this, and what was not measured?"""

import functools
from collections import Counter
from collections.abc import Callable

from reports.grid import counted
from reports.report import Report
from runners.result import SHARED_GPU, CellResult, Status

QUESTION, GAPS = "Can I train on this?", "Not measured"
_SHOW_TRAINING = {"grads", "step"}
_HOW_CELLS_RAN: list[tuple[Callable[[CellResult], bool], str]] = [
    (lambda result: result.device == "cpu", "ran on the CPU, so GPU kernels and NCCL were not tested there"),
    (
        lambda result: result.device == SHARED_GPU,
        "had ranks that shared a GPU and sent their messages through the host, so NCCL was not tested there",
    ),
    (lambda result: bool(result.tf32), "used TF32, and so did their floor: small fp32 faults hide there"),
]
_WITHOUT_VERDICT = {
    Status.ERROR: "ended in an error",
    Status.TIMEOUT: "ran out of time",
    Status.MISSING: "did not come back",
    Status.SKIP: "skipped on this machine",
    Status.UNSUPPORTED: "unsupported",
}


@functools.lru_cache(1)  # each of the reports asks
def answer(report: Report) -> str:
    failing = {result.id for result, _ in report.failing}
    others = [result for result in report.ran if result.id not in failing]
    passing = [result for result in others if result.status is Status.PASS]
    num_known = len(others) - len(passing)
    num_trained = sum(
        {check.check for check in result.checks if check.status is Status.PASS} >= _SHOW_TRAINING
        for result in passing
    )
    parts = {
        f"did not pass, from {counted(len(report.causes), 'cause')}": len(failing),
        "showed a known fault of the engine, which training would meet too": num_known,
        "passed without both grads and step, which does not show that training is right": len(passing)
        - num_trained,
        "passed with grads and step": num_trained,
    }
    if report.interrupted or report.unmeasured or report.is_shard:
        word = "This run does not say."
    elif not num_trained:
        word = "No." if failing or num_known else "This run does not say."
    elif num_trained < sum(result.status is not Status.UNSUPPORTED for result in report.results) or failing:
        word = "Only on some cells."
    else:
        word = "Yes, as far as it was measured."
    return " ".join([word, *(f"{counted(count, 'cell')} {what}." for what, count in parts.items() if count)])


@functools.lru_cache(1)
def gaps(report: Report) -> list[str]:
    ran, lines = report.ran, _without_verdict(report)
    if (
        ran
        and not (asked := dict.fromkeys(check.check for _, check in report.rows())).keys() >= _SHOW_TRAINING
    ):
        lines.append(f"Any check but {', '.join(asked)}.")
    if miniatures := list(dict.fromkeys(result.axes.model for result in ran if result.miniature)):
        names = ", ".join(miniatures) if len(miniatures) < 6 else f"{len(miniatures)} of the models"
        verb = "is a miniature" if len(miniatures) == 1 else "are miniatures"
        lines.append(f"{names} {verb} with random weights, not the pretrained model.")
    for is_meant, remark in _HOW_CELLS_RAN:
        if count := sum(map(is_meant, ran)):
            lines.append(f"{'All cells' if count == len(ran) else f'{count} of {len(ran)} cells'} {remark}.")
    if ran and not report.is_shard and all(result.axes.dtype != "fp32" for result in ran):
        command = ran[0].rerun.replace(f" dtype={ran[0].axes.dtype} ", " dtype=fp32 ")
        lines.append(
            f"No cell ran in fp32, and 16 bits hide small faults such as a wrong epsilon. Run: {command}"
        )
    if count := sum(any(note.startswith("Not witnessed") for note in result.notes) for result in ran):
        lines.append(
            f"In {counted(count, 'cell')}, a setting was not seen to take effect. The notes say which."
        )
    if report.is_shard:
        lines.append(f"{counted(len(report.planned_elsewhere), 'cell')} of the sweep belong to other shards.")
    return lines


def _without_verdict(report: Report) -> list[str]:
    lines = []
    for status, words in _WITHOUT_VERDICT.items():
        pairs = [pair for pairs in report.reasons(status).values() for pair in pairs]
        whole = {
            result.id for result, _ in pairs if not any(check.status.measured for check in result.checks)
        }
        names = Counter(check.check for result, check in pairs if result.id not in whole)
        parts = [counted(len(whole), "cell")] * bool(whole)
        parts += [f"{name} in {counted(count, 'cell')}" for name, count in names.items()]
        lines += [f"{words.capitalize()}: {', '.join(parts)}."] * bool(parts)
    return lines
