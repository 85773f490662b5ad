"""Rules that say which options would do nothing in a cell. Planning and the ranks both apply them."""

import functools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from runners.layout import Layout

# Shell patterns for the names of options, whether those options are idle in the cell, and why.
Rule = tuple[str, object, str]


@functools.cache
def matches(name: str, patterns: str) -> bool:
    """Whether one of the shell patterns, which white space separates, matches the name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def is_off(value: Any) -> bool:
    """Switching a feature off is true of a cell that lacks the feature, so such an option is never idle."""
    return not value or value == "none"


def why_idle(name: str, value: Any, rules: Iterable[Rule]) -> str | None:
    reasons = (reason for patterns, holds, reason in rules if holds and matches(name, patterns))
    return None if is_off(value) else next(reasons, None)


def without_peers(patterns: str, layout: Layout) -> Rule:
    """For rows of `vary` alone. A file's own `options` may serve many layouts, and are not refused for it."""
    return patterns, layout.dp * layout.cp == 1, "no other rank has the same weights to reduce with"


def idle_among(options: Mapping[str, Any], rules: list[Rule]) -> dict[str, str]:
    return {name: reason for name, value in options.items() if (reason := why_idle(name, value, rules))}
