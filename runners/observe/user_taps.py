"""Reads a backend file's `taps`: the user's module names, mapped to Hugging Face's."""

import re
from collections.abc import Iterable, Mapping


def match_taps(patterns: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that matches a pattern to its Hugging Face name.

    A `*` matches one part of a dotted name. The matched parts fill the `*`s of the HF name in order.
    """
    matched = {}
    for name in names:
        for theirs, hf_name in patterns.items():
            if match := re.fullmatch(re.escape(theirs).replace(r"\*", "([^.]+)"), name):
                matched[name] = hf_name.replace("*", "{}").format(*match.groups())
    return matched
