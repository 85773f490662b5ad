"""The report of a failure that was cut down, written for an engine's issue tracker."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from reports.formats.markdown import bullets, code, table, text
from reports.grid import cell_name, figures
from runners.result import CellResult, CheckResult


class CutOutcome(StrEnum):
    FAILS = "still fails"
    PASSES = "the fault is gone"
    UNCLEAR = "no answer"


@dataclass(frozen=True)
class Need:
    """What a fault needs, if a cut makes it go away."""

    text: str
    subject: str = ""  # shared by needs that differ only in degree, such as "tp" and "tp4"


@dataclass(frozen=True)
class Try:
    """One cut that was tried, and what came of it."""

    name: str
    need: Need | None
    outcome: CutOutcome
    remark: str

    def __str__(self) -> str:
        return f"{self.name}: {self.outcome}{f' ({self.remark})' if self.remark else ''}"


@dataclass(frozen=True)
class Shrunk:
    original: CellResult
    result: CellResult
    check: CheckResult
    refused: Sequence[Try]  # every cut of the smallest case

    def _needs(self, outcome: CutOutcome) -> dict[str, str]:
        """The needs by subject. Of two with one subject, the later says more."""
        needs = [tried.need for tried in self.refused if tried.need and tried.outcome is outcome]
        return {need.subject or need.text: need.text for need in needs}

    @property
    def summary(self) -> str:
        needs = self._needs(CutOutcome.PASSES)
        unclear = [need for subject, need in self._needs(CutOutcome.UNCLEAR).items() if subject not in needs]
        first = (
            f"The fault needs {_listed(list(needs.values()))}." if needs else "No cut made the fault go away."
        )
        return f"{first} Not known whether it needs {_listed(unclear)}." if unclear else first


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def render_shrunk(shrunk: Shrunk) -> str:
    return "\n\n".join(_blocks(shrunk)) + "\n"


def _blocks(shrunk: Shrunk) -> Iterator[str]:
    result, check = shrunk.result, shrunk.check
    yield f"# {text(result.axes.backend)} at {result.axes.layout}: {check.check} {check.status}"
    yield f"At {code(check.where)}: {text(check.reason)}." if check.where else f"{text(check.reason)}."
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
    settings = {
        "options": result.cell["backend"]["options"],
        "model's config": result.cell["model"]["config"],
    }
    for title, data in settings.items():
        if data:
            yield f"The {title}:"
            yield _fenced(json.dumps(data, indent=2), "json")
    yield "## Versions"
    yield bullets([text(f"{name} {version}") for name, version in result.versions.items()])
    yield "## What was tried"
    yield f"It was cut down from {code(cell_name(shrunk.original))}. No further cut keeps the failure:"
    rows = [[text(tried.name), tried.outcome, text(tried.remark)] for tried in shrunk.refused]
    yield table(rows, ["cut", "outcome", "remark"]) if rows else "Nothing is left to cut."


def _facts(result: CellResult) -> dict[str, Any]:
    cell = result.cell
    batch, patches = cell["input"], cell["backend"]["patches"]
    rows = f"{batch['batch_size']} {batch['rows']} rows of up to {batch['length']} random tokens"
    source = batch["name"] if batch["prompts"] or batch.get("size") else rows
    return {
        "model": f"{result.axes.model}, with random weights" if result.miniature else result.axes.model,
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
