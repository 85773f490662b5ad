"""The outcome of one comparison, and how a list of such findings becomes a check's verdict."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from runners.result import NO_FLOOR, CheckResult, Series, Status


@dataclass(frozen=True)
class Finding:
    where: str
    what: str  # the reason, if this is the one that is reported
    error: float
    floor: float | None = None  # None: only an error of 0 passes
    limit: float | None = None
    max_abs: float | None = None
    mean_abs: float | None = None
    is_relative: bool = False  # whether `error` is relative, so that all zeros would score 1
    rule: str = ""  # the name of the limit
    subject: str = ""  # what was measured, such as "its gradient"

    @property
    def ratio(self) -> float | None:
        return None if self.floor is None else self.error / self.floor

    @property
    def excess(self) -> float:
        """The ratio divided by its limit, so a value above 1 fails. NaN counts as infinite."""
        if self.floor is None or self.limit is None:
            return 0.0 if self.error == 0 else math.inf
        excess = self.error / self.floor / self.limit
        return math.inf if math.isnan(excess) else excess


def broken(where: str, what: object) -> Finding:
    return Finding(where, str(what), math.inf)


def not_finite(where: str, what: str) -> Finding:
    return Finding(where, what, math.nan)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.excess > 1]


def explained(findings: Iterable[Finding], cause: str | None) -> list[Finding]:
    return [
        replace(each, what=f"{each.what}; {cause}") if cause and each.excess > 1 else each
        for each in findings
    ]


def conclude(
    check: str, findings: Sequence[Finding], series: dict[str, Series] | None = None, first: bool = False
) -> CheckResult:
    """Report the worst finding; with `first`, the first that fails."""
    if not findings:
        return CheckResult(check=check, status=Status.FAIL, reason="the backend reported nothing to compare")
    if overflowed := [each for each in findings if each.floor is not None and not math.isfinite(each.floor)]:
        return CheckResult(check=check, status=Status.ERROR, where=overflowed[0].where, reason=NO_FLOOR)
    failed = failures(findings)
    if not failed and (noise := noise_that_hides_everything(findings)):
        floor, subject = noise
        fix = "raise the rate" if "update" in subject else "lower lr= or use fp32"
        reason = f"the floor is {min(floor, 100):.0%} of the signal, so zeros would pass; {fix}"
        return CheckResult(check=check, status=Status.ERROR, reason=reason)
    chosen = (
        failed[0]
        if failed and first
        else max(findings, key=lambda each: (each.excess, each.floor is not None))
    )
    # When a bit-exact check passes, every error is 0, so there is no worst place to name.
    is_quiet = not failed and chosen.floor is None
    return CheckResult(
        check=check,
        status=Status.FAIL if failed else Status.PASS,
        ratio=chosen.ratio,
        limit=chosen.limit,
        error=chosen.error,
        floor=chosen.floor,
        max_abs=chosen.max_abs,
        mean_abs=chosen.mean_abs,
        where="" if is_quiet else chosen.where,
        reason=chosen.what if failed else "",
        largest_error=max(map(_bounded_error, failed), default=None),
        has_nan=any(math.isnan(bad.error) or not math.isfinite(bad.max_abs or 0) for bad in failed),
        ratios=_largest_ratios(findings),
        series={title: each.rounded(_digits(title)) for title, each in (series or {}).items()},
    )


def _digits(title: str) -> int:
    """The number of digits to keep in a plotted series.

    Losses and norms are compared with the truth's digit by digit, whereas only the size of an error matters.
    """
    return 9 if title in ("loss", "gradient norm") else 3


def _largest_ratios(findings: Sequence[Finding]) -> dict[str, float]:
    ranked = sorted((each for each in findings if each.rule), key=lambda each: each.excess)
    return {each.rule: each.ratio or 0.0 for each in ranked}


def _bounded_error(finding: Finding) -> float:
    return math.inf if finding.floor is None or math.isnan(finding.error) else finding.error


def noise_that_hides_everything(findings: Sequence[Finding]) -> tuple[float, str] | None:
    by_subject = defaultdict(list)
    for each in findings:
        if each.is_relative and each.floor and each.limit:
            by_subject[each.subject].append((each.floor, each.limit))
    for subject, relative in by_subject.items():
        if statistics.median(floor * limit for floor, limit in relative) >= 1:
            return statistics.median(floor for floor, _ in relative), subject
    return None
