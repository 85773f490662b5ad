"""The first screen of every report: can I train on this, and what was not measured?"""

import functools
from collections import Counter
from collections.abc import Callable
from enum import Enum

from reports.grid import command, counted
from reports.older_results import arguments_of
from reports.report import Report
from runners.notes import NoteKind
from runners.result import SHARED_GPU, CellResult, Status

QUESTION = "Can I train on this?"
GAPS = "Not measured"
_SHOW_TRAINING = {"grads", "step"}
_HOW_CELLS_RAN: list[tuple[Callable[[CellResult], bool], str]] = [
    (lambda result: result.device == "cpu", "ran on the CPU, so GPU kernels and NCCL were not tested there"),
    (
        lambda result: result.device == SHARED_GPU,
        "had ranks that shared a GPU and sent their messages through the host, so NCCL was not tested there",
    ),
    (lambda result: bool(result.tf32), "used TF32, and so did their floor: small fp32 faults hide there"),
    (
        lambda result: result.without_dropout,
        "had dropout turned off, so training with it was not tested there",
    ),
]
_WITHOUT_VERDICT = {
    Status.ERROR: "ended in an error",
    Status.TIMEOUT: "ran out of time",
    Status.MISSING: "did not come back",
    Status.UNJUDGED: "unjudged",
    Status.SKIP: "skipped on this machine",
    Status.UNSUPPORTED: "unsupported",
}


class _Standing(Enum):
    """What a cell says about training, as the predicate of a sentence about such cells."""

    WRONG = "failed"
    KNOWN_FAULT = "showed a known fault of the engine, which training would meet too"
    UNFINISHED = "ended without all verdicts"
    UNJUDGED = "had checks that matrix could not judge"
    UNTRAINED = "did not measure both grads and step"
    TRAINED = "passed with grads and step"


@functools.lru_cache(1)  # each of the reports asks
def answer(report: Report) -> str:
    """The answer to `QUESTION`, with the number of cells of each standing. Unsupported cells have none."""
    counts = Counter(
        _standing(result) for result in report.results if result.status is not Status.UNSUPPORTED
    )
    details = [f"{counted(counts[kind], 'cell')} {kind.value}." for kind in _Standing if counts[kind]]
    return " ".join([_short_answer(report, set(counts)), *details])


def _short_answer(report: Report, found: set[_Standing]) -> str:
    unknown = "This run does not say."
    faulty = {_Standing.WRONG, _Standing.KNOWN_FAULT}
    if report.interrupted or report.is_shard:
        return unknown
    if found == {_Standing.TRAINED}:
        return "Yes, as far as it was measured." if report.has_passed else unknown
    if _Standing.TRAINED in found:
        return "Only on some cells."
    if found & faulty:
        return "No." if found <= faulty else "Not on some cells, and for the rest this run does not say."
    return unknown


def _standing(result: CellResult) -> _Standing:
    statuses = {check.status for check in result.checks}
    if statuses & {Status.FAIL, Status.XFAIL}:
        return _Standing.WRONG if Status.FAIL in statuses else _Standing.KNOWN_FAULT
    if statuses & {Status.ERROR, Status.TIMEOUT, Status.MISSING}:
        return _Standing.UNFINISHED
    if Status.UNJUDGED in statuses:
        return _Standing.UNJUDGED
    measured = {check.check for check in result.checks if check.status.measured}
    return _Standing.TRAINED if measured >= _SHOW_TRAINING else _Standing.UNTRAINED


@functools.lru_cache(1)
def gaps(report: Report) -> list[str]:
    """The lines under `GAPS`: all that a pass of this run does not speak for."""
    ran = report.ran
    lines = _without_verdict(report)
    asked = dict.fromkeys(check.check for _, check in report.rows())
    if ran and not asked.keys() >= _SHOW_TRAINING:
        lines.append(f"Any check but {', '.join(asked)}.")
    if miniatures := list(dict.fromkeys(result.axes.model for result in ran if result.miniature)):
        names = ", ".join(miniatures) if len(miniatures) < 6 else f"{len(miniatures)} of the models"
        verb = "is a miniature" if len(miniatures) == 1 else "are miniatures"
        lines.append(f"{names} {verb} with random weights, not the pretrained model.")
    lines += _positions(ran)
    for is_meant, remark in _HOW_CELLS_RAN:
        if count := sum(map(is_meant, ran)):
            lines.append(f"{'All cells' if count == len(ran) else f'{count} of {len(ran)} cells'} {remark}.")
    if in_fp32 := fp32_command(report):
        lines.append(
            f"No cell ran in fp32, and 16 bits hide small faults such as a wrong epsilon. Run: {in_fp32}"
        )
    if count := sum(NoteKind.NOT_WITNESSED in (result.note_kinds or ()) for result in ran):
        lines.append(
            f"In {counted(count, 'cell')}, a setting was not seen to take effect. The notes say which."
        )
    lines += [note for note, kind in report.notes.items() if kind is NoteKind.NOT_TESTED]
    if report.is_shard:
        lines.append(f"{counted(len(report.planned_elsewhere), 'cell')} of the sweep belong to other shards.")
    return lines


def fp32_command(report: Report) -> str | None:
    """The command that runs the first cell in fp32, if no cell ran in fp32."""
    if not report.ran or report.is_shard or any(result.axes.dtype == "fp32" for result in report.ran):
        return None
    arguments = arguments_of(report.ran[0])
    return command("dtype=fp32" if word.startswith("dtype=") else word for word in arguments)


def _positions(ran: list[CellResult]) -> list[str]:
    lengths = [result.num_positions for result in ran if result.num_positions]
    if not lengths:
        return []
    line = f"Any position past the longest that was tested: {_longest(lengths)}."
    trained = [result.num_trained_positions for result in ran if result.num_trained_positions]
    if trained and _longest(trained) != _longest(lengths):
        line += f" In training: {_longest(trained)}."
    return [line]


def _longest(lengths: list[int]) -> str:
    in_some = f", and in some cells only {min(lengths):,}" if min(lengths) < max(lengths) else ""
    return f"{max(lengths):,} tokens{in_some}"


def _without_verdict(report: Report) -> list[str]:
    lines = []
    for status, words in _WITHOUT_VERDICT.items():
        pairs = [pair for pairs in report.reasons(status).values() for pair in pairs]
        alike = {status, Status.UNSUPPORTED}
        whole = {result.id for result, _ in pairs if all(check.status in alike for check in result.checks)}
        names = Counter(check.check for result, check in pairs if result.id not in whole)
        parts = [counted(len(whole), "cell")] if whole else []
        parts += [f"{name} in {counted(count, 'cell')}" for name, count in names.items()]
        if parts:
            lines.append(f"{words.capitalize()}: {', '.join(parts)}.")
    return lines
