"""Reads a backend file's `taps`: the user's module names, mapped to Hugging Face's."""

import re
from collections.abc import Iterable, Mapping


def match_taps(patterns: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Their name: HF's name. Each `*` stands for one dotted part, and carries over in order."""
    matched = {}
    for name in names:
        for theirs, hf_name in patterns.items():
            if match := re.fullmatch(re.escape(theirs).replace(r"\*", "([^.]+)"), name):
                matched[name] = hf_name.replace("*", "{}").format(*match.groups())
    return matched
