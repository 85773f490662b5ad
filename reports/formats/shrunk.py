"""The report of a failure that was cut down, written for an engine's issue tracker."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from reports.formats.markdown import bullets, code, table, text
from reports.grid import cell_name, figures
from runners.result import CellResult, CheckResult


class Outcome(StrEnum):
    FAILS = "still fails"
    PASSES = "the fault is gone"
    UNCLEAR = "no answer"


@dataclass(frozen=True)
class Try:
    name: str
    need: str | None
    outcome: Outcome
    remark: str

    def __str__(self) -> str:
        return f"{self.name}: {self.outcome}{f' ({self.remark})' if self.remark else ''}"


@dataclass(frozen=True)
class Shrunk:
    original: CellResult
    result: CellResult
    check: CheckResult
    refused: Sequence[Try]  # every cut of the smallest case

    def _needs(self, outcome: Outcome) -> list[str]:
        # Of "tp" and "tp4", or of two counts of layers, the later says more.
        needs = [each.need for each in self.refused if each.need and each.outcome is outcome]
        return list({_subject(need): need for need in needs}.values())

    @property
    def summary(self) -> str:
        needs = self._needs(Outcome.PASSES)
        said = set(map(_subject, needs))
        unclear = [need for need in self._needs(Outcome.UNCLEAR) if _subject(need) not in said]
        first = f"The fault needs {_listed(needs)}." if needs else "No cut made the fault go away."
        return f"{first} Not known whether it needs {_listed(unclear)}." if unclear else first


def _subject(need: str) -> str:
    return need.split()[-1].rstrip("es") if need.startswith("more than") else need.rstrip("0123456789")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def render_shrunk(shrunk: Shrunk) -> str:
    return "\n\n".join(_blocks(shrunk)) + "\n"


def _blocks(shrunk: Shrunk) -> Iterator[str]:
    result, check, cell = shrunk.result, shrunk.check, shrunk.result.cell
    yield f"# {text(result.axes.backend)} at {result.axes.layout}: {check.check} {check.status}"
    yield f"{f'At {code(check.where)}: ' if check.where else ''}{text(check.reason)}."
    yield text(shrunk.summary)
    if numbers := figures(check):
        yield "## Figures"
        yield f"{numbers.capitalize()}."
        if check.floor:
            yield (
                "The error is the distance from Hugging Face's model in fp64, on the same tokens. "
                "The floor is the distance that rounding alone gives Hugging Face's model in this dtype. "
                "The ratio is the error over the floor, and a correct run stays under the limit."
            )
    if not check.status.measured and result.log_tail:
        yield "## The end of the log"
        yield _fenced(result.log_tail, "")
    yield "## To reproduce"
    yield _fenced(result.rerun, "sh")
    yield bullets([f"{name}: {text(str(value))}" for name, value in _facts(result).items() if value])
    for title, data in {
        "options": cell["backend"]["options"],
        "model's config": cell["model"]["config"],
    }.items():
        if data:
            yield f"The {title}:"
            yield _fenced(json.dumps(data, indent=2), "json")
    yield "## Versions"
    yield bullets([text(f"{name} {version}") for name, version in result.versions.items()])
    yield "## What was tried"
    yield f"It was cut down from {code(cell_name(shrunk.original))}. No further cut keeps the failure:"
    rows = [[text(each.name), each.outcome, text(each.remark)] for each in shrunk.refused]
    yield table(rows, ["cut", "outcome", "remark"]) if rows else "Nothing is left to cut."


def _facts(result: CellResult) -> dict[str, Any]:
    cell = result.cell
    batch, patches = cell["input"], cell["backend"]["patches"]
    rows = f"{batch['batch_size']} {batch['rows']} rows of up to {batch['length']} random tokens"
    source = batch["name"] if batch["prompts"] or batch.get("size") else rows
    return {
        "model": f"{result.axes.model}{', with random weights' * result.miniature}",
        "layers": cell["model"]["traits"]["num_layers"],
        "dtype": result.axes.dtype,
        "device": f"{result.device} ({result.device_name})",
        "input": None if cell["backend"]["script"] else source,
        "microbatches on each data-parallel rank": batch["microbatches"],
        "patches": ", ".join([*patches["before_build"], *patches["after_build"]]),
    }


def _fenced(content: str, language: str) -> str:
    fence = "```" + "`" * content.count("```")
    return f"{fence}{language}\n{content}\n{fence}"
