"""A backend file's `script` and `serve`, and the placeholders in their command lines."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from runners.base.records import Record
from runners.errors import unknown

LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "MATRIX_API_KEY"
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # `${NAME}` is a shell's
_COMMON = ("model", "scratch", "config", "dtype", "torch_dtype", "ranks")
SCRIPT_PLACEHOLDERS = (*_COMMON, "bf16", "fp16", "zero", "dp", "tp", "pp", "cp", "ep", "vp", "sp")
SERVE_PLACEHOLDERS = (*_COMMON, "port")
LLAMA_CPP_PLACEHOLDERS = (*SERVE_PLACEHOLDERS, "gguf", "ggml_type", "slots", "context", "threads")


class Script(Record):
    """A user's training script. Its arguments may hold placeholders, such as `{model}`."""

    program: str  # a file, or with `is_module` what `python -m` would take
    is_module: bool = False
    arguments: tuple[str, ...] = ()
    folder: Path  # the config folder


class Serve(Record):
    """The command that starts a server. Its words may hold placeholders, such as `{port}`."""

    words: tuple[str, ...]
    folder: Path  # the config folder, where it starts


def fill(words: Iterable[str], values: Mapping[str, object]) -> list[str]:
    try:
        return [PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in words]
    except KeyError as error:
        raise unknown("placeholder", error.args[0], values) from None
