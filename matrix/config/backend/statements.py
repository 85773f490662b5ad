"""Splits a shell script, or a plain list of flags, into statements."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from runners.errors import UsageError

CHAINED = "&&"
_PUNCTUATION = "();&|<>\n"
# shlex would also take a `#` inside a word for a comment. Quotes are matched so that they are skipped.
_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|\\[ \t]+#[^\n]*\n|(?<![^\s(])#[^\n]*""", re.DOTALL)
_CONTINUATION = re.compile(r"\\[ \t]*(\n|\Z)")
_COMPUTED = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`")
_DESCRIPTOR = re.compile(r"(?<=\s)\d(?=>)")


def statements(text: str, path: Path) -> Iterator[list[str]]:
    """An array comes as `NAME=`, `(` and its words. What follows `&&` or `||` starts with `CHAINED`."""
    words: list[str] = []
    in_array = is_redirected = False
    for token in _tokens(text, path):
        if token.strip(_PUNCTUATION) or not token:
            words += [] if is_redirected or token in ("$@", "${@}", "$*") else [token]
            is_redirected = False
            continue
        for mark in re.findall(r"&&|\|\||>&|.", token, re.DOTALL):
            if in_array:
                in_array = mark != ")"
            elif mark in ("(", ")"):
                in_array = mark == "(" and bool(words) and words[-1].endswith("=")
                words.append(mark)
            elif mark in ("<", ">", ">&"):
                is_redirected = True
            elif words != [CHAINED]:
                yield words
                words, is_redirected = [CHAINED] if mark in ("&&", "||") else [], False
    if in_array:
        raise UsageError(f"{path}: the array {words[0][:60]}( is left open. Close it with `)`.")


def _tokens(text: str, path: Path) -> list[str]:
    text = _COMMENT.sub(lambda match: match[1] or " ", text.replace("\xa0", " "))
    text = _DESCRIPTOR.sub("", _COMPUTED.sub("$…", _CONTINUATION.sub(" ", text)))
    lexer = shlex.shlex(f"{text}\n", posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        return list(lexer)
    except ValueError:
        raise UsageError(f"{path}: a quote is left open. Close it.") from None
