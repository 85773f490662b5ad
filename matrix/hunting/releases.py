"""Lists a package's releases, and searches them for the first whose verdict differs."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from runners.errors import UsageError, unknown
from runners.launch.overlays import PipFailed, run_pip
from runners.result import Status

Verdict = dict[str, Status]  # by check, and by cell if there are several


def releases_between(package: str, *ends: str) -> list[str]:
    """The releases, oldest first, with both ends. A pre-release counts only as an end."""
    try:
        first, last = sorted(map(Version, ends))
        listing = run_pip(Path(sys.executable), ["index", "versions", "--pre", "--", package], {})
    except InvalidVersion as error:
        raise UsageError(f"{error}. Write a release as 0.19.2.") from None
    except PipFailed as failure:
        raise UsageError(f"pip cannot list the releases of {package}: {failure}") from None
    found = re.search(r"^Available versions: (.*)", listing, re.MULTILINE)
    releases = sorted(map(Version, found[1].split(", "))) if found else []
    for end in (first, last):
        if end not in releases:
            raise unknown(f"release of {package}", str(end), map(str, releases))
    if first == last:
        raise UsageError("Give two different releases: one from before the change and one from after it.")
    between = [release for release in releases if first < release < last and not release.is_prerelease]
    return [str(release) for release in (first, *between, last)]


@dataclass(frozen=True)
class Bisection:
    before: str  # the last release that was seen with the first one's verdict
    after: str  # the first that was seen with another, or the last release if there is none
    verdicts: tuple[Verdict, Verdict]
    passed_over: list[str]  # between the two


def bisect(releases: Sequence[str], verdict_of: Callable[[str], Verdict | None]) -> Bisection | None:
    """Passes over a release whose verdict is None. Returns None if fewer than two have one."""
    left = list(releases)
    verdicts: dict[str, Verdict] = {}

    def has_verdict(place: int) -> bool:
        verdict = verdict_of(left[place])
        if verdict is None:
            del left[place]
            return False
        verdicts[left[place]] = verdict
        return True

    for end in (0, -1):
        while len(left) > 1 and not has_verdict(end):
            pass
    if len(verdicts) < 2:
        return None
    while len(left) > 2 and verdicts[left[0]] != verdicts[left[-1]]:
        middle = len(left) // 2
        if has_verdict(middle):
            left = left[middle:] if verdicts[left[middle]] == verdicts[left[0]] else left[: middle + 1]
    between = releases[releases.index(left[0]) + 1 : releases.index(left[-1])]
    passed_over = [release for release in between if release not in left]
    return Bisection(left[0], left[-1], (verdicts[left[0]], verdicts[left[-1]]), passed_over)
