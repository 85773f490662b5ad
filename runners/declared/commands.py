"""A backend file's `script` and `serve`, and the placeholders in their command lines."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import PositiveInt

from runners.base.records import Record
from runners.errors import unknown

LOOPBACK = "127.0.0.1"
KEY_VARIABLE = "MATRIX_API_KEY"
PLACEHOLDER = re.compile(r"(?<![$\\])\{(\w+)\}")  # `${NAME}` is a shell's, and `\{name}` is plain text
_IN_BRACES, _ESCAPED = re.compile(r"\{\w+\}"), re.compile(r"\\(\{\w+\})")
VIEW = "view"  # the folder of a job in which its scratch folder lies
EMPTY_FOLDER = "matrix-scratch"  # `{scratch}`, in the folder where a script starts
VIEW_DEPTH = 4  # the levels of the user's path that it repeats, so that `../data` is found
# Through these, a test would start real jobs on a cluster.
CLUSTER_LAUNCHERS = ("srun", "sbatch", "mpirun", "mpiexec", "pdsh")
_COMMON = ("model", "scratch", "config", "dtype", "torch_dtype", "ranks")
SCRIPT_PLACEHOLDERS = (*_COMMON, "bf16", "fp16", "fp8", "zero", "dp", "tp", "pp", "cp", "ep", "vp", "sp")
SERVE_PLACEHOLDERS = (*_COMMON, "port")
LLAMA_CPP_PLACEHOLDERS = (*SERVE_PLACEHOLDERS, "gguf", "ggml_type", "slots", "context", "threads")


class Script(Record):
    """A user's training script or launch command. Its arguments may hold placeholders, such as `{model}`."""

    program: (
        str  # a Python file; with `is_module`, what `python -m` would take; with `is_command`, any program
    )
    is_module: bool = False
    is_command: bool = False
    arguments: tuple[str, ...] = ()
    folder: Path  # its relative paths start here


class Fit(Record):
    """The largest batch that a script is left with. Its ranks and its dtype then follow the cell too."""

    rows: PositiveInt = 2  # in a microbatch
    microbatches: PositiveInt = 2
    length: PositiveInt | None = None


class Serve(Record):
    """The command that starts a server. Its words may hold placeholders, such as `{port}`."""

    words: tuple[str, ...]
    folder: Path  # the config folder, where it starts


def fill(words: Iterable[str], values: Mapping[str, object]) -> list[str]:
    try:
        filled = [PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in words]
    except KeyError as error:
        raise unknown("placeholder", error.args[0], values) from None
    return [_ESCAPED.sub(r"\1", word) for word in filled]


def escaped(word: str) -> str:
    """The spelling of a word in which nothing is a placeholder."""
    return _IN_BRACES.sub(r"\\\g<0>", word)


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program).name))
