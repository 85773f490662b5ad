"""The outcome of one comparison, and how a list of such findings becomes a check's verdict."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from runners.result import Cause, CheckResult, Series, Status

_NO_FLOOR = (
    "Hugging Face's own model overflows in this dtype, so there is no floor to judge by; "
    "use bf16, or a dtype file with a lower loss_scale"
)
# Plotted losses and norms are compared with the truth's digit by digit. Of an error, only the size matters.
_DIGITS = {"loss": 9, "gradient norm": 9}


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
    is_of_update: bool = False  # a larger learning rate would lower its floor
    aside: str = ""  # the part of `what` that only says how far off it is
    cause: Cause | None = None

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


def contradiction(where: str, what: str) -> Finding:
    """The ranks ran in another layout or dtype than the cell names."""
    return Finding(where, what, math.inf, cause=Cause.CONTRADICTED)


def not_finite(where: str, what: str) -> Finding:
    return Finding(where, what, math.nan)


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.excess > 1]


def explained(findings: Iterable[Finding], cause: str | None) -> list[Finding]:
    """Adds the cause to the reason of each finding that fails."""
    return [
        replace(finding, what=f"{finding.what}; {cause}") if cause and finding.excess > 1 else finding
        for finding in findings
    ]


def conclude(
    check: str, findings: Sequence[Finding], series: dict[str, Series] | None = None, first: bool = False
) -> CheckResult:
    """A check's verdict. It reports the worst finding; with `first`, the first that fails."""
    if not findings:
        return CheckResult(check=check, status=Status.FAIL, reason="the backend reported nothing to compare")
    for finding in findings:
        if finding.floor is not None and not math.isfinite(finding.floor):
            return CheckResult(
                check=check, status=Status.ERROR, where=finding.where, reason=_NO_FLOOR, cause=Cause.NO_FLOOR
            )
    failed = failures(findings)
    if not failed and (too_noisy := _too_noisy(check, findings)):
        return too_noisy
    if failed and first:
        chosen = failed[0]
    else:
        chosen = max(findings, key=lambda finding: (finding.excess, finding.floor is not None))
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
        cause=chosen.cause if failed else None,
        asides=(chosen.aside,) if failed and chosen.aside else (),
        largest_error=max(map(_bounded_error, failed), default=None),
        has_nan=any(math.isnan(bad.error) or not math.isfinite(bad.max_abs or 0) for bad in failed),
        ratios=_largest_ratios(findings),
        series={title: plot.rounded(_DIGITS.get(title, 3)) for title, plot in (series or {}).items()},
    )


def _largest_ratios(findings: Sequence[Finding]) -> dict[str, float]:
    ranked = sorted((finding for finding in findings if finding.rule), key=lambda finding: finding.excess)
    return {finding.rule: finding.ratio or 0.0 for finding in ranked}


def _bounded_error(finding: Finding) -> float:
    return math.inf if finding.floor is None or math.isnan(finding.error) else finding.error


def _too_noisy(check: str, findings: Sequence[Finding]) -> CheckResult | None:
    """An error, if the floors of some subject are so high that all zeros would pass."""
    by_subject = defaultdict(list)
    for finding in findings:
        if finding.is_relative and finding.floor and finding.limit:
            by_subject[finding.subject].append((finding.floor, finding.limit, finding.is_of_update))
    for relative in by_subject.values():
        if statistics.median(floor * limit for floor, limit, _ in relative) < 1:
            continue
        floor = statistics.median(floor for floor, _, _ in relative)
        is_of_update = any(flag for _, _, flag in relative)
        fix = "raise the rate" if is_of_update else "lower lr= or use fp32"
        reason = f"the floor is {min(floor, 100):.0%} of the signal, so zeros would pass; {fix}"
        cause = Cause.SMALL_UPDATE if is_of_update else Cause.NOISY_FLOOR
        return CheckResult(check=check, status=Status.ERROR, reason=reason, cause=cause)
    return None
