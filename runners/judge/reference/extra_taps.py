"""The modules whose outputs a backend file asks to have compared."""

import re
from collections.abc import Mapping

from runners.errors import unknown
from runners.jobs.reference import ReferenceSpec
from runners.observe.taps import match_taps


def extra_taps(spec: ReferenceSpec, names: Mapping[str, object]) -> list[str]:
    """The HF modules that the backend's `taps` add to the usual ones."""
    wanted: dict[str, str] = {}
    for pattern in spec.taps:
        if not (matched := match_taps({pattern: pattern}, names)):
            raise unknown("HF module in taps", pattern, (re.sub(r"\b\d+\b", "*", name) for name in names))
        wanted |= matched
    return [name for name in wanted if name not in spec.model.traits.tapped_modules]
