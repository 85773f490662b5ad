"""The releases of other packages that a backend or a layout needs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.version import Version

from runners.obstacles import reworded


class Need(NamedTuple):
    what: str  # an `Unjudged`, if it is the truth that needs the release
    package: str
    release: str  # the oldest release that supports `what`


def first_unmet(needs: Iterable[Need], versions: Mapping[str, str]) -> str | None:
    """Describe the first need whose package is too old, or return None.

    A package that is missing from `versions` is ignored, because the machine that runs the cell may have it.
    """
    for what, package, release in needs:
        if package in versions and Version(versions[package]).release < Version(release).release:
            found = versions[package]
            return reworded(what, f"{what} needs {package} {release} or later, and the backend has {found}")
    return None
