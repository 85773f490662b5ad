"""The one error that is the user's to fix."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""


def unknown(what: str, name: str, choices: Iterable[str], hint: str = "") -> UsageError:
    options = sorted(set(choices))
    nearest = difflib.get_close_matches(name.lower(), options, n=1, cutoff=0.5)
    parts = [f"Unknown {what} {name!r}."]
    if nearest:
        parts.append(f"Did you mean {nearest[0]!r}?")
    if options and (len(options) <= 20 or not nearest):
        parts.append(f"Choose from: {', '.join(options[:40])}{', ...' if options[40:] else '.'}")
    return UsageError(" ".join([*parts, hint]).strip())
