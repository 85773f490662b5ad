"""The first screen of every report: can I train on this, and what was not measured?"""

import functools
from collections import Counter
from collections.abc import Callable

from reports.grid import counted
from reports.report import Report
from runners.notes import NoteKind
from runners.result import SHARED_GPU, CellResult, Status

QUESTION, GAPS = "Can I train on this?", "Not measured"
_WRONG, _KNOWN, _UNFINISHED, _UNJUDGED, _UNTRAINED, _TRAINED, _UNSUPPORTED = range(7)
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


@functools.lru_cache(1)  # each of the reports asks
def answer(report: Report) -> str:
    kinds = Counter(map(_kind, report.results))
    words = {
        _WRONG: "failed",
        _KNOWN: "showed a known fault of the engine, which training would meet too",
        _UNFINISHED: "ended without all verdicts",
        _UNJUDGED: "had checks that matrix could not judge",
        _UNTRAINED: "did not measure both grads and step",
        _TRAINED: "passed with grads and step",
    }
    word, found = "This run does not say.", kinds.keys() - {_UNSUPPORTED}
    found = set() if report.interrupted or report.is_shard else found
    if found == {_TRAINED}:
        word = "Yes, as far as it was measured." if report.has_passed else word
    elif _TRAINED in found:
        word = "Only on some cells."
    elif found & {_WRONG, _KNOWN}:
        word = (
            "No."
            if found <= {_WRONG, _KNOWN}
            else "Not on some cells, and for the rest this run does not say."
        )
    return " ".join(
        [word, *(f"{counted(kinds[kind], 'cell')} {what}." for kind, what in words.items() if kinds[kind])]
    )


def _kind(result: CellResult) -> int:
    statuses = {check.status for check in result.checks}
    if statuses & {Status.FAIL, Status.XFAIL}:
        return _WRONG if Status.FAIL in statuses else _KNOWN
    if statuses & {Status.ERROR, Status.TIMEOUT, Status.MISSING}:
        return _UNFINISHED
    if Status.UNJUDGED in statuses:
        return _UNJUDGED
    if {check.check for check in result.checks if check.status.measured} >= _SHOW_TRAINING:
        return _TRAINED
    return _UNSUPPORTED if statuses == {Status.UNSUPPORTED} else _UNTRAINED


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
    lines += _positions(ran)
    for is_meant, remark in _HOW_CELLS_RAN:
        if count := sum(map(is_meant, ran)):
            lines.append(f"{'All cells' if count == len(ran) else f'{count} of {len(ran)} cells'} {remark}.")
    if ran and not report.is_shard and all(result.axes.dtype != "fp32" for result in ran):
        command = ran[0].rerun.replace(f" dtype={ran[0].axes.dtype} ", " dtype=fp32 ")
        lines.append(
            f"No cell ran in fp32, and 16 bits hide small faults such as a wrong epsilon. Run: {command}"
        )
    if count := sum(NoteKind.NOT_WITNESSED in (result.note_kinds or ()) for result in ran):
        lines.append(
            f"In {counted(count, 'cell')}, a setting was not seen to take effect. The notes say which."
        )
    lines += [note for note, kind in report.notes.items() if kind is NoteKind.NOT_TESTED]
    if report.is_shard:
        lines.append(f"{counted(len(report.planned_elsewhere), 'cell')} of the sweep belong to other shards.")
    return lines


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
        parts = [counted(len(whole), "cell")] * bool(whole)
        parts += [f"{name} in {counted(count, 'cell')}" for name, count in names.items()]
        lines += [f"{words.capitalize()}: {', '.join(parts)}."] * bool(parts)
    return lines
