"""A backend file's `serve`."""

import re
from pathlib import Path

from runners.base.records import Record

LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "MATRIX_API_KEY"
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # `${NAME}` is a shell's
PLACEHOLDERS = ("model", "port", "scratch", "config", "dtype", "torch_dtype", "ranks")
LLAMA_CPP_PLACEHOLDERS = ("gguf", "ggml_type", "slots", "context", "threads")


class Serve(Record):
    """The command that starts a server. Its words may hold placeholders, such as `{port}`."""

    words: tuple[str, ...]
    folder: Path  # the config folder, where it starts
