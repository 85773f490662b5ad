"""Collects the values that may be secret, each with the text that is shown in its place."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runners.cell import Backend
from runners.privacy.harmless import is_harmless, is_own_text, is_path, is_public_variable, may_be_password
from runners.privacy.secrets.declared import declared, references
from runners.privacy.secrets.patterns import BLANK, is_secret_option, is_secret_variable, secret_spans

Labels = dict[str, str]  # by value

# Letters with digits, or in mixed case, as a generated secret has them. `flash_attention_2` has neither.
_GENERATED = re.compile(
    r"(?=[^\W_]*\d)(?=[^\W_]*[^\W\d_])[^\W_]{6,}|(?=[A-Za-z]*[a-z][A-Z])[A-Za-z]{12,}|^(?=.*\d)(?=.*[-A-Z])[\w-]{12,}$"
)
_FILE_NAME = re.compile(r"(~|\.{1,2}|/[\w.-]+)(/[\w.-]+)+/?")
_PLACEHOLDER = re.compile(r"\{\w+\}")


def command_values(public: str) -> Labels:
    """The secrets of the environment and the configs. A doubtful one is none if `public` shows it anyway."""
    labels = {
        value: BLANK
        for value, is_certain in _inherited(tuple(os.environ.items())).items()
        if is_certain or value not in public
    }
    for value in declared().given:
        if not is_path(value):
            labels |= dict.fromkeys(_with_parts(value), BLANK)
    for value, reference in references().items():
        labels |= dict.fromkeys(_with_parts(value), BLANK) | {value: reference}
    return labels


@functools.lru_cache(4)
def _inherited(variables: tuple[tuple[str, str], ...]) -> dict[str, bool]:
    """Every value that could be a secret, and whether its name or its form says that it is one."""
    possible: list[str] = []
    certain: list[str] = []
    for name, value in variables:
        value = value.strip()
        certain += secrets_in(value)
        if is_path(value):
            continue
        if is_secret_variable(name) and may_be_password(value):
            certain += [value, *_with_parts(value)]
        elif not (is_public_variable(name) or is_harmless(value)):
            possible += [value, *filter(_looks_generated, value.split())]
    return dict.fromkeys(possible, False) | dict.fromkeys(certain, True)


def backend_values(backend: Backend) -> Labels:
    labels = dict.fromkeys(_option_secrets(backend.options), BLANK)
    for name, value in backend.env.items():
        # A traceback stays readable if a folder keeps its variable's name.
        labels |= dict.fromkeys(_with_parts(value.strip()), f"${{{name}}}" if is_path(value) else BLANK)
        if is_secret_variable(name) and may_be_password(value):
            labels.setdefault(value, BLANK)
    for text in (*backend.pip, backend.url or ""):
        labels |= dict.fromkeys(secrets_in(text), BLANK)
    if backend.script:
        labels |= _argument_values(backend.script.arguments, backend.script.folder)
    if backend.serve:
        flags = [f"--{name}={value}" for name, value in backend.options.items()]
        labels |= _argument_values([*backend.serve.words[1:], *flags], backend.serve.folder)
    return labels


def _argument_values(words: Sequence[str], folder: Path) -> Labels:
    labels: Labels = {}
    for flag, value in flag_values(words):
        labels |= dict.fromkeys(secrets_in(value), BLANK)
        if is_secret_option(flag) and not _PLACEHOLDER.search(value):
            labels |= dict.fromkeys(_with_parts(value), BLANK)
            if may_be_password(value) and not is_own_text(value):
                labels[value] = BLANK
        elif is_opaque(value, folder):
            labels |= dict.fromkeys(filter(_looks_generated, [value, *re.split(r"[/\s?&=@:]", value)]), BLANK)
    return labels


def flag_values(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each word, the flag that it belongs to and the value in it. Either may be empty."""
    flag = ""
    for word in words:
        if pair := re.fullmatch(r"([-+~]*[A-Za-z][\w.-]*)=(.*[^=].*)", word, re.DOTALL):
            # What follows a secret's flag is its value, though it may look like `name=value`.
            yield (flag, word) if is_secret_option(flag) and not word.startswith("-") else (pair[1], pair[2])
            flag = ""
        elif re.match(r"--[A-Za-z]|-[A-Za-z]$", word):
            flag = word
            yield flag, ""
        else:
            yield flag, word
            flag = ""


def is_opaque(value: str, folder: Path | str) -> bool:
    """Whether an argument is nothing that matrix knows: no number, placeholder, file or word of its own."""
    is_file = is_path(value) or _FILE_NAME.fullmatch(value) or os.path.exists(os.path.join(folder, value))
    return not (is_harmless(value) or is_file or _PLACEHOLDER.search(value))


def _option_secrets(options: Any, name: str = "") -> Iterator[str]:
    if isinstance(options, Mapping):
        for key, value in options.items():
            yield from _option_secrets(value, str(key))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _option_secrets(value, name)
    elif isinstance(options, str):
        yield from _with_parts(options) if is_secret_option(name) else secrets_in(options)


def _looks_generated(value: str) -> bool:
    is_long_word = len(value) >= 8 and "://" not in value
    return is_long_word and bool(_GENERATED.search(value)) and not is_harmless(value)


def secrets_in(text: str) -> list[str]:
    return [text[start:stop] for start, stop in secret_spans(text) if not is_harmless(text[start:stop])]


def _with_parts(value: str) -> list[str]:
    """The value, its words and any password in it, since a program may print one of them alone."""
    words = [word for word in value.split() if not word.startswith("-")]
    return [part for part in (value, *words, *secrets_in(value)) if not is_harmless(part)]
