"""The kinds of reason why a check gets no verdict.

A plain string says that the engine, the layout or the script has no such thing, and gives `unsupported`.
The other kinds are strings too, so that a spec can pass on any reason without knowing its kind.
"""

from collections.abc import Sequence

from runners.declared.check_specs import IDENTICAL
from runners.result import Axes


class Unjudged(str):
    """The stack does it, or the user named it, and matrix cannot judge it. This fails the run."""


class UnjudgedIfNamed(str):
    """The backend offers no way to do it. That is `unjudged` only where `checks` asks for the check."""


def reworded(reason: str, text: str) -> str:
    """`text`, as a reason of the same kind."""
    return type(reason)(text)


def way_out(check: str, judged: Sequence[str], axes: Axes) -> str:
    """The end of a reason, which says how to leave an `unjudged` check out. `judged` are those that run."""
    if kept := [name for name in judged if name != IDENTICAL]:
        line = "against=null" if check == IDENTICAL else f"checks=[{','.join(kept)}]"
        return f"; {line} leaves it out"
    cell = f"model: {axes.model}, dtype: {axes.dtype}, layout: {axes.layout}, backend: {axes.backend}"
    return f"; exclude: [{{{cell}}}] in a sweep leaves it out"
