"""Reads a backend file's `script`, `serve` and `url`. No message repeats what may be a server's secret."""

import ast
import re
import shlex
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from matrix.config.files.paths import CONF, find_path
from matrix.config.files.yaml_file import load_yaml
from runners.cell import Backend
from runners.declared import commands
from runners.declared.commands import (
    CLUSTER_LAUNCHERS,
    KEY_VARIABLE,
    LOOPBACK,
    PLACEHOLDER,
    Script,
    Serve,
    is_python,
)
from runners.errors import UsageError, unknown

# The optional libraries, each with a module that takes seconds to import.
SLOW_IMPORTS = {"datasets": "datasets", "peft": "peft", "trl": "trl.trainer.sft_trainer"}
SERVER_KEYS = {"serve", "url"}
_SECRET_FLAG = re.compile(
    r"(--([\w-]+[-_])?(api[-_]?keys?|hf[-_]token|password|secret))(=.*)?|(\w*API_KEY)=.*"
)
_SHIPPED_SERVERS = "runners.backends.server."
# These act on a model that matrix builds in its own ranks.
_ENGINE_KEYS = ("build", "export", "checkpoint", "lora", "taps", "sampler", "patches.after_build")
_ONLY_FOR_SCRIPTS = {
    "objective": "describes the loss of a script",
    "fit": "cuts the settings of a script",
    "ignore_critic": "is about the models of a script",
    "resume_with": "adds words to a script's command",
}
_NOT_FOR_SCRIPTS = dict.fromkeys(
    ("options", "vary", "options_file", *_ENGINE_KEYS),
    "`{key}` has no effect beside `script`. Do that in the script.",
)
_NOT_FOR_SERVERS = dict.fromkeys(
    (*_ENGINE_KEYS, "patches.before_build", "must_call", "frozen", "autocast"),
    "`{key}` has no effect on a server. Remove it.",
) | {"options_file": "a server takes no `options_file`. Name the file with the server's own flag."}
# By the key that makes a backend one of that kind: each key that it refuses, with the message.
_REFUSED = {
    "script": _NOT_FOR_SCRIPTS,
    "serve": _NOT_FOR_SERVERS,
    "url": {
        **_NOT_FOR_SERVERS,
        "pip": "`pip` cannot change a server that is running. Remove it, or use `serve`.",
        "options": "`options` are a server's flags, so they have no effect beside `url`.",
    },
}


def read_script(typed: Any, file: Path, typed_folder: Any = None) -> dict[str, Any]:
    """The fields of a backend that follow from its `script`: the script itself, and what it imports."""
    words = _split(typed, file, "script")
    is_for_python = False
    if words and is_python(words[0]):
        rest = words[2:] if words[1:2] == ["-u"] else words[1:]
        is_for_python = not rest or rest[0] == "-m" or not rest[0].startswith("-")
        words = rest if is_for_python else words
    is_module = words[:1] == ["-m"]
    if is_module:
        words = words[1:]
    program, *arguments = words or [""]
    if not program or re.match(r"-|\w+=", program):
        raise UsageError(f"{file}: script: start it with the program. Variables go in `env`.")
    if Path(program).name in CLUSTER_LAUNCHERS:
        raise UsageError(f"{file}: script: leave out {program} and its options. matrix starts the ranks.")
    arguments = read_script_words(arguments, file, "script")
    folder = _start_folder(file, typed_folder)
    path = None if is_module else find_path(program, [folder, file.parent, Path.cwd()], Path.is_file)
    is_command = not (is_module or is_for_python) and not (
        _is_python_file(path) if path else program.endswith(".py")
    )
    imported = {program.partition(".")[0]} if is_module else set()
    if not (is_module or is_command):
        if not path:
            raise UsageError(f"{file}: script: {program} is not a file in {folder} or in the working folder.")
        program, imported = str(path), _top_level_imports(path)
    elif is_command and path and "/" not in program:
        program = f"./{program}" if path.parent == folder else str(path)
    packages = sorted(imported & SLOW_IMPORTS.keys())
    script = Script(
        program=program, is_module=is_module, is_command=is_command, arguments=arguments, folder=folder
    )
    return {"script": script, "packages": packages, "preload": [SLOW_IMPORTS[name] for name in packages]}


def _start_folder(file: Path, typed: Any) -> Path:
    if typed is None:
        return file.parent.parent.absolute()
    if not (folder := find_path(str(typed), [Path.cwd(), file.parent.parent], Path.is_dir)):
        raise UsageError(
            f"{file}: folder: {typed} is not a folder in the working folder or the config folder."
        )
    return folder.resolve()


def _is_python_file(path: Path) -> bool:
    """A file with no `#!` line is one too, since nothing else could run it."""
    with path.open("rb") as file:
        first = file.readline(200)
    is_other = first.startswith((b"#!", b"\x7fELF")) or path.suffix == ".sh"
    return path.suffix == ".py" or not is_other


def read_script_words(typed: Any, file: Path, key: str) -> list[str]:
    """Words for a script's command line, which may hold placeholders."""
    words = _split(typed, file, key)
    _check_placeholders(words, commands.SCRIPT_PLACEHOLDERS, file, key)
    if variable := re.search(r"\$\{(\w+)\}", " ".join(words)):
        raise UsageError(f"{file}: {key}: no shell fills in {variable[0]}. Write ${{oc.env:{variable[1]}}}.")
    return words


def _top_level_imports(path: Path) -> set[str]:
    """The packages that the script imports unconditionally."""
    try:
        statements = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return set()  # its own interpreter may be newer, or will name the mistake
    names = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in statements if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def over_inherited_server(base: dict[str, Any], own: dict[str, Any], file: Path) -> dict[str, Any]:
    """The fields that a file's own `serve` or `url` replaces. Inherited options go with their command."""
    if not own.keys() & SERVER_KEYS:
        return {}
    if own.keys() >= SERVER_KEYS:
        raise UsageError(f"{file}: `serve` starts a server, and `url` names a running one. Keep one.")
    if "target" not in own and not base.keys() & SERVER_KEYS:
        raise UsageError(
            f"{file}: `serve` and `url` need a server's protocol. Remove `extends`, or name one."
        )
    keys = {"serve": None, "url": None, "options": own.get("options", {})}
    if "url" in own:
        spec = own.get("spec", "runners.backends.server.spec.RunningServerSpec")
        return keys | {"url": _read_url(own["url"], file), "spec": spec}
    words = _split(own["serve"], file, "serve")
    if not words or re.match(r"\w+=", words[0]):
        raise UsageError(f"{file}: serve: start it with the program. Variables go in `env`.")
    return keys | {"serve": Serve(words=words, folder=file.parent.parent.absolute())}


def _read_url(typed: Any, file: Path) -> str:
    try:
        url = urlsplit(str(typed))
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(f"{file}: url: write it as http://HOST:PORT.")
    if "@" in url.netloc or url.query or url.fragment:
        raise UsageError(
            f"{file}: url: reports show it, so it takes no password or query. Set {KEY_VARIABLE}."
        )
    return str(typed)


def check_kind(backend: Backend, file: Path) -> None:
    """Refuses the keys that this kind of backend (an engine, a script, a server) cannot use."""
    for key, use in _ONLY_FOR_SCRIPTS.items():
        if getattr(backend, key) and not backend.script:
            raise UsageError(f"{file}: `{key}` {use}, so it needs `script`.")
    if (backend.sampler_layout != "single" or backend.sends != "merged") and not backend.sampler:
        raise UsageError(f"{file}: `sampler_layout` and `sends` need a `sampler`.")
    if backend.sleeps and not backend.serve:
        raise UsageError(
            f"{file}: `sleeps` is for a server that matrix starts. Put it in the sampler's file."
        )
    if backend.log_probs and backend.script:
        raise UsageError(f"{file}: `log_probs` has no effect beside `script`. Remove it.")
    if backend.script and backend.target != load_yaml(CONF / "script.yaml")["target"]:
        raise UsageError(f"{file}: `script` stands in place of `extends` and `_target_`. Keep one.")
    if backend.target.startswith(_SHIPPED_SERVERS) and not (backend.serve or backend.url):
        raise UsageError(f"{file}: a server needs `serve` or `url`.")
    for kind, refused in _REFUSED.items():
        for key, message in refused.items():
            if getattr(backend, kind) and attrgetter(key)(backend):
                raise UsageError(f"{file}: {message.format(key=key)}")
    check_command(backend, file)


def check_command(backend: Backend, file: Path) -> None:
    """Refuses a `serve` that has a secret, an unknown placeholder, no port or a public address."""
    if not backend.serve:
        return
    # A word may be a whole command, as after `sh -c`.
    words = " ".join(backend.serve_command).split()
    for word in words:
        if secret := _SECRET_FLAG.fullmatch(word):
            raise UsageError(
                f"{file}: reports show the command, so it takes no {secret[1] or secret[5]}. "
                f"Give the server its secret in `env`, and matrix its key in {KEY_VARIABLE}."
            )
    # A user's class is not imported here, and may be a subclass of llama.cpp's.
    may_be_llama_cpp = "LlamaCpp" in backend.target or not backend.target.startswith(_SHIPPED_SERVERS)
    known = commands.LLAMA_CPP_PLACEHOLDERS if may_be_llama_cpp else commands.SERVE_PLACEHOLDERS
    _check_placeholders(words, known, file, "serve")
    if "port" not in PLACEHOLDER.findall(" ".join(words)):
        raise UsageError(f"{file}: serve: it has no {{port}}, so matrix could not find the server. Add it.")
    for host in re.findall(r"--host[ =](\S+)", " ".join(words)):
        if host not in (LOOPBACK, "localhost"):
            raise UsageError(f"{file}: serve: a server listens on loopback only. Write --host {LOOPBACK}.")


def _split(typed: Any, file: Path, key: str) -> list[str]:
    """Splits a command that is given as text or as a list."""
    if isinstance(typed, list):
        return list(map(str, typed))
    try:
        return shlex.split(re.sub(r"\\\s", " ", str(typed)))
    except ValueError as error:
        raise UsageError(f"{file}: {key}: {error}.") from None


def _check_placeholders(words: Sequence[str], known: Collection[str], file: Path, key: str) -> None:
    for name in PLACEHOLDER.findall(" ".join(words)):
        if name not in known:
            raise UsageError(f"{file}: {key}: {unknown('placeholder', name, known)}")
