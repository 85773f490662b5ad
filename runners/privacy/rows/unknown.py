"""Finds rows of data by their form: as token ids, and as the quoted text of a row that matrix never read."""

import re
from collections.abc import Iterator
from itertools import pairwise

from runners.privacy.harmless import is_own_text
from runners.privacy.secrets.patterns import Span

# A shape has fewer numbers. A tensor's go on in the next line, and NumPy's have no commas.
_IDS = re.compile(r"(?<![\w.-])-?\d{1,7}(?:(?:,\s*|\s+)-?\d{1,7}(?![\w.:-])){5,}")
_LARGEST_FLAG = 9  # a list of such numbers is a mask, or a pattern of layers
# A value in a mapping or a list, as Python and JSON print one. One that was cut short has no closing quote.
_QUOTED = re.compile(r"""(?:(?<=['"]: )|(?<=['"]:)|(?<=['"], )|(?<=[\[=]))(['"])((?:\\.|(?!\1)[^\\\n])+)""")
_WITHOUT_SPACES = re.compile(r"[^\W\x00-\x7f]{8}|(?:\\u[0-9a-f]{4}){8}")


def token_id_spans(text: str) -> Iterator[Span]:
    for match in _IDS.finditer(text):
        numbers = list(map(int, re.findall(r"-?\d+", match[0])))
        is_range = len({after - before for before, after in pairwise(numbers)}) == 1  # such as ranks
        if max(numbers) > _LARGEST_FLAG and not is_range:
            yield match.span()


def quoted_text_spans(text: str) -> Iterator[Span]:
    for match in _QUOTED.finditer(text):
        value = match[2]
        is_text = len(value.split()) >= 4 or _WITHOUT_SPACES.search(value)
        if is_text and not is_own_text(value):
            yield match.span(2)
