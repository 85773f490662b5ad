"""Which values are no secret, whatever they are called. Blanking one of these would only garble a report."""

import functools
import os
import re
from pathlib import Path

SHORTEST_SECRET = 6  # shorter values, such as "true", would blank out ordinary words
_SHORTEST_NAMED = 4  # where its name says that it is a secret
_NUMBER = re.compile(r"[-+]?\d{0,7}(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
# The shell, the scheduler and CI set these. Reading a log takes them.
_PUBLIC_VARIABLE = re.compile(
    r"LANG(UAGE)?|LC_\w+|(COLOR)?TERM(_PROGRAM)?|USER|LOGNAME|HOME|(OLD)?PWD|HOST(NAME)?|MASTER_ADDR"
    r"|CONDA_DEFAULT_ENV|VIRTUAL_ENV_PROMPT|\w+_VERSION|\w+_VISIBLE_DEVICES|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|SLURM\w*_(NODENAME|NODELIST|HOST|ADDR|ID|JOBID|PARTITION|USER)|GITHUB_(SHA|REF\w*|REPOSITORY\w*|JOB)"
)


def is_harmless(value: str) -> bool:
    return len(value) < SHORTEST_SECRET or is_number(value) or is_own_text(value)


def may_be_password(value: str) -> bool:
    """Whether a value with a secret's name may be one. A switch can have such a name too."""
    is_word = is_own_text(value.lower()) and not value.isdigit()
    return len(value) >= SHORTEST_SECRET or (len(value) >= _SHORTEST_NAMED and not is_word)


def is_number(value: str) -> bool:
    """Whether it is a number of at most seven digits before the point, as settings are."""
    return bool(_NUMBER.fullmatch(value))


def is_public_variable(name: str) -> bool:
    return bool(_PUBLIC_VARIABLE.fullmatch(name))


@functools.lru_cache(4096)
def is_own_text(text: str) -> bool:
    """Whether matrix's own source has it, as it has "megatron" and "disabled"."""
    return text in _own_text()


@functools.cache
def _own_text() -> str:
    root = Path(__file__).parents[2]
    files = [*root.glob("runners/**/*.py"), *root.glob("matrix/**/*.py"), *root.glob("conf/**/*.yaml")]
    return "\n".join(f"{file.stem}\n{file.read_text(encoding='utf-8')}" for file in files)


@functools.lru_cache(4096)
def is_path(value: str) -> bool:
    """Whether it names something in a folder that exists, or is a list with such an entry."""
    entries = [] if "://" in value else value.split(os.pathsep)
    return any(
        os.path.isabs(entry)
        and (os.path.exists(entry) or (entry.count(os.sep) > 1 and os.path.isdir(os.path.dirname(entry))))
        for entry in entries
    )
