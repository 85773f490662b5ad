"""The values that this command's configs took from the environment, or give to their jobs.

They are noted as each file is read, because any later message may repeat one.
"""

import os
import re
from collections.abc import Iterable

from runners.base.records import Record
from runners.privacy.harmless import SHORTEST_SECRET, is_harmless, is_public_variable
from runners.privacy.secrets.patterns import BLANK, blank, is_secret_variable, url_spans

_REFERENCE = re.compile(r"""\$\{\s*oc\.env:\s*\\?['"]?([^\s{}$,'"\\]+)""")


class DeclaredValues(Record):
    filled: dict[str, str] = {}  # by name, the values that replaced a `${oc.env:NAME}`
    given: frozenset[str] = frozenset()  # the values in each `env`


_declared = DeclaredValues()


def declared() -> DeclaredValues:
    return _declared


def set_declared(values: DeclaredValues) -> None:
    """Replaces the noted values: for a new command, or for a job that did not read the files itself."""
    global _declared
    _declared = values


def note_references(text: str) -> None:
    if names := [name for name in _REFERENCE.findall(text) if name in os.environ]:
        set_declared(_declared.but(filled=_declared.filled | {name: os.environ[name] for name in names}))


def note_given(values: Iterable[str]) -> None:
    set_declared(_declared.but(given=_declared.given.union(values)))


def reference_to(name: str) -> str:
    return f"${{oc.env:{name}}}"


def references() -> dict[str, str]:
    """For each value that may be secret, the `${oc.env:NAME}` that gave it."""
    return {
        # A folder's path loses its last slash on its way into a cell.
        (value.rstrip("/") if os.path.isdir(value) else value): reference_to(name)
        for name, value in _declared.filled.items()
        if not (is_harmless(value) or is_public_variable(name))
        or (is_secret_variable(name) and len(value) >= SHORTEST_SECRET)
    }


def as_setting(text: str) -> str:
    """The value of a setting with no secret in it, in a form that the command line reads back.

    Only a secret that was typed into a URL, and that no variable holds, cannot be read back.
    """
    if not _declared.filled and "://" not in text:
        return text
    by_value = references()
    # The name of a row of `vary` has its values in lower case, and is read in any case.
    by_value |= {value.lower(): reference for value, reference in by_value.items() if "+" in text}
    for start, stop in url_spans(text):
        holders = (name for name, value in os.environ.items() if value == text[start:stop])
        if name := next(holders, None):
            by_value.setdefault(text[start:stop], reference_to(name))
    if by_value:
        pattern = "|".join(map(re.escape, sorted(by_value, key=len, reverse=True)))
        text = re.sub(pattern, lambda match: by_value.get(match[0], BLANK), text)
    return blank(text, list(url_spans(text)))
