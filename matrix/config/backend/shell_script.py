"""Finds the flags and their values in a plain list, or in a shell script, which is read and never run."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runners.errors import UsageError

_CHAINED = "&&"
_PUNCTUATION = "();&|<>\n"
# shlex would also take a `#` inside a word for a comment. Quotes are matched so that they are skipped.
_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|\\[ \t]+#[^\n]*\n|(?<![^\s(])#[^\n]*""", re.DOTALL)
_CONTINUATION = re.compile(r"\\[ \t]*(\n|\Z)")
_COMPUTED = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`")
_DESCRIPTOR = re.compile(r"(?<=\s)\d(?=>)")
_MAX_CHARACTERS = 1_000_000  # of one variable, since each assignment can double it
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^{}]*))?\}")
_PREFIXES = ("then", "else", "do", "{", "export", "local", "declare", "readonly", "-a", _CHAINED)
_HOUSEKEEPING = ("[", "[[", "}", "set", "unset", "cd", "mkdir", "echo", "exit", "ulimit")
_IS_EQUAL = {"=": True, "==": True, "-eq": True, "!=": False, "-ne": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A word processor turns `--` into a dash, and `-lr` lacks one. Neither may pass for the value of a flag.
_BROKEN_FLAG = re.compile("[-\u2010-\u2015\u2212]+[A-Za-z]")
_LIST_OF_FLAGS = re.compile(r"\$\{?\w*(ARGS|OPTIONS|OPTS|FLAGS)\w*(\[[@*]\])?\}?", re.IGNORECASE)


class Word(NamedTuple):
    text: str
    is_conditional: bool = False

    @property
    def is_flag(self) -> bool:
        return bool(re.match(r"--[A-Za-z]", self.text))


def split_words(text: str) -> list[Word]:
    """Splits a string that holds a flag and its value, or many flags, as scripts and lists often do."""
    if not re.search(r"(^|\s)(--[A-Za-z]|\$)", text):
        return [Word(text)]
    return [Word(part.strip("'\"")) for part in text.split() if part != "\\"]


def as_mapping(words: Iterable[Word], path: Path) -> dict[str, Any]:
    """Each flag's value: true if it has none, a list if it has several. Of repeats, the last counts."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.is_flag:
            name, equals, value = word.text.partition("=")
            flags.pop(name, None)
            values = flags[name] = [value] if equals else []
        elif values != [] and _LIST_OF_FLAGS.fullmatch(word.text):
            raise UsageError(f"{path}: the file does not say what {word.text} holds. Write its flags out.")
        elif values is None or _BROKEN_FLAG.match(word.text):
            raise UsageError(f"{path}: {word.text[:60]!r} is not a flag. Write flags as `--name value`.")
        else:
            values.append(word.text)
    typed = {name: list(map(scalar, texts)) or [True] for name, texts in flags.items()}
    return {name: scalars if len(scalars) > 1 else scalars[0] for name, scalars in typed.items()}


def scalar(text: str) -> Any:
    if _NUMBER.fullmatch(text) and len(text) < 100:
        return float(text) if set(text) & set(".eE") else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def script_words(text: str, path: Path) -> list[Word]:
    """The arguments of the Python program that the script starts, or else all the flags that it has."""
    script = _Script(path)
    for statement in _statements(text, path):
        script.read(statement)
    return script.words()


def _statements(text: str, path: Path) -> Iterator[list[str]]:
    """The words of each statement. An array is `NAME=`, `(` and its words. `&&` starts a chained one."""
    words: list[str] = []
    in_array = is_redirected = False
    for token in _tokens(text, path):
        if token.strip(_PUNCTUATION) or not token:
            if not is_redirected and token not in ("$@", "${@}", "$*"):
                words.append(token)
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
            elif words != [_CHAINED]:
                yield words
                words = [_CHAINED] if mark in ("&&", "||") else []
                is_redirected = False
    if in_array:
        raise UsageError(f"{path}: the array {words[0][:60]}( is left open. Close it with `)`.")


def _tokens(text: str, path: Path) -> list[str]:
    text = _COMMENT.sub(lambda match: match[1] or " ", text.replace("\xa0", " "))
    text = _DESCRIPTOR.sub("", _COMPUTED.sub("$…", _CONTINUATION.sub(" ", text)))
    lexer = shlex.shlex(f"{text}\n", posix=True, punctuation_chars=_PUNCTUATION)
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise UsageError(f"{path}: a quote is left open. Close it.") from None


class _Script:
    """Follows a script's variables and conditions, a statement at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # For each open `if`, `case` or loop, whether each of its tests so far holds. None is not known.
        self.blocks: list[list[bool | None]] = []
        self.awaits_then = False
        self.variables: dict[str, list[Word]] = {}
        self.used: set[str] = set()
        self.launches: list[list[Word]] = []
        self.loose: list[Word] = []  # flags on lines of their own
        self.strays: list[str] = []

    def read(self, statement: list[str]) -> None:
        is_chained = statement[:1] == [_CHAINED]
        statement = self._follow_blocks(statement)
        is_skipped = any(True in tests[:-1] or tests[-1] is False for tests in self.blocks)
        if not statement or is_skipped or statement[0] in _HOUSEKEEPING:
            return
        is_conditional = is_chained or any(None in tests for tests in self.blocks)
        matches = [_ASSIGNMENT.fullmatch(text) for text in statement]
        if matches[0] and statement[1:2] == ["("]:
            self._assign(matches[0], statement[2:], is_conditional)
        elif all(matches):
            for match in filter(None, matches):
                self._assign(match, [match[3]], is_conditional)
        else:
            self._command(self._expand(statement))

    def _follow_blocks(self, statement: list[str]) -> list[str]:
        """Returns what is left of the statement after its keywords."""
        first, *rest = statement or [""]
        if first in ("if", "case", "for", "while", "until"):
            self.blocks.append([self._test(rest) if first == "if" else None])
            self.awaits_then = first == "if"
            return []
        if not self.blocks:
            return self._follow_blocks(rest) if first in _PREFIXES else statement
        if first in ("fi", "esac", "done"):
            self.blocks.pop()
            return []
        if first in ("elif", "else"):
            self.blocks[-1].append(first == "else" or self._test(rest))
        if first == _CHAINED and self.awaits_then:
            self.blocks[-1][-1] = None
        self.awaits_then = first == "elif" or (self.awaits_then and first != "then")
        if first in _PREFIXES or rest[:1] == [")"]:  # the latter is a label of a `case`
            return self._follow_blocks(rest if first in _PREFIXES else rest[1:])
        return [] if self.awaits_then else statement

    def _test(self, texts: list[str]) -> bool | None:
        """Decides only whether two values that the file sets are equal."""
        if len(texts) != 5 or texts[0] not in ("[", "[[") or texts[2] not in _IS_EQUAL:
            return None
        left, right = (_VARIABLE.sub(self._value, texts[i]) for i in (1, 3))
        return None if set(left + right) & set("$*?[") else (left == right) == _IS_EQUAL[texts[2]]

    def _assign(self, match: re.Match[str], texts: list[str], is_conditional: bool) -> None:
        name = match[1]
        before = self.variables.get(name, [])
        words = self._expand(texts)
        self.used.discard(name)
        if match[2]:
            words = [*before, *words]
        if is_conditional:
            # Either value may hold. Only words that are carried over, as in A="$A --flag", are certain.
            kept = set(map(id, before)) & set(map(id, words))
            both = [*(word for word in before if id(word) not in kept), *words]
            words = [word if id(word) in kept else word._replace(is_conditional=True) for word in both]
        if is_conditional and words and not any(word.is_flag for word in words):
            words = [Word(f"${name}")]
        if sum(len(word.text) + 1 for word in words) > _MAX_CHARACTERS:
            raise UsageError(f"{self.path}: ${name} expands to over {_MAX_CHARACTERS:,} characters.")
        self.variables[name] = words

    def _command(self, words: list[Word]) -> None:
        program = next((i for i, word in enumerate(words) if word.text.endswith(".py")), None)
        is_value = len(words) == 1 and self.loose and self.loose[-1].is_flag  # a word on each line
        if not words or words[0].is_flag or is_value:
            self.loose += words
        elif program is None:
            self.strays.append(" ".join(word.text for word in words))
        elif any(word.is_flag or "$" in word.text for word in words[program + 1 :]):
            self.launches.append(words[program + 1 :])

    def _expand(self, texts: list[str]) -> list[Word]:
        words: list[Word] = []
        for word in (part for text in texts for part in split_words(text)):
            whole = _VARIABLE.fullmatch(word.text)
            if whole and (name := whole[1] or whole[2]) in self.variables:
                self.used.add(name)
                words += self.variables[name]
            elif text := _VARIABLE.sub(self._value, word.text):
                words += split_words(text)
        return words

    def _value(self, match: re.Match[str]) -> str:
        """A variable's text. One that the file does not set, and that has no default, stays as written."""
        name = match[1] or match[2]
        if name in self.variables:
            return " ".join(word.text for word in self.variables[name])
        return match[0] if match[3] is None else match[3]

    def words(self) -> list[Word]:
        if len({tuple(launch) for launch in self.launches}) > 1:
            raise UsageError(f"{self.path} starts more than one Python program. Keep the one that trains.")
        if self.launches:
            return [*self.launches[0], *self.loose]
        if self.strays:
            raise UsageError(
                f"{self.path}: {self.strays[0][:60]!r} is neither a flag nor a command that starts a .py "
                "file. Write flags as `--name value`."
            )
        unused = [words for name, words in self.variables.items() if name not in self.used]
        lists = [words for words in unused if any(word.is_flag for word in words)]
        return [*(word for words in lists for word in words), *self.loose]
