"""Reads a backend file's `serve` and `url`. No message repeats either, since it may hold a secret."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from matrix.config.backend.command_words import command_words
from matrix.config.files.paths import CONF
from matrix.config.files.yaml_file import load_yaml
from runners.backends.server.command import unfilled_command
from runners.cell import Backend
from runners.declared.serving import (
    KEY_VARIABLE,
    LLAMA_CPP_PLACEHOLDERS,
    LOOPBACK,
    PLACEHOLDER,
    PLACEHOLDERS,
    Serve,
)
from runners.errors import UsageError, unknown

SERVER_KEYS = {"serve", "url"}
_SECRET_FLAG = re.compile(
    r"(--([\w-]+[-_])?(api[-_]?keys?|hf[-_]token|password|secret))(=.*)?|(\w*API_KEY)=.*"
)
# matrix cannot reach inside a server.
_NOT_FOR_SERVERS = (
    "build",
    "export",
    "checkpoint",
    "lora",
    "taps",
    "must_call",
    "frozen",
    "autocast",
    "sampler",
)


def over_inherited_server(base: dict[str, Any], own: dict[str, Any], file: Path) -> dict[str, Any]:
    """What replaces the merged keys. Inherited options are flags of the inherited command, and go with it."""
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
    return keys | {"serve": _read_serve(own["serve"], file)}


def plain_server() -> dict[str, Any]:
    return {**load_yaml(CONF / "server.yaml"), "serve": None}


def check_server(backend: Backend, file: Path) -> None:
    if not (backend.serve or backend.url):
        if backend.target.startswith("runners.backends.server."):
            raise UsageError(f"{file}: a server needs `serve` or `url`.")
        return
    given = [key for key in _NOT_FOR_SERVERS if getattr(backend, key)]
    for key in given + ["patches"] * bool(backend.patches.before_build or backend.patches.after_build):
        raise UsageError(f"{file}: `{key}` has no effect on a server. Remove it.")
    if backend.options_file:
        raise UsageError(
            f"{file}: a server takes no `options_file`. Name the file with the server's own flag."
        )
    if backend.serve:
        _check_command(unfilled_command(backend), backend, file)
    elif backend.pip:
        raise UsageError(f"{file}: `pip` cannot change a server that is running. Remove it, or use `serve`.")
    elif backend.options:
        raise UsageError(f"{file}: `options` are a server's flags, so they have no effect beside `url`.")


def _read_serve(typed: Any, file: Path) -> Serve:
    serve = Serve(words=tuple(command_words(typed, file, "serve")), folder=file.parent.parent.absolute())
    if not serve.words or re.match(r"\w+=", serve.words[0]):
        raise UsageError(f"{file}: serve: start it with the program. Variables go in `env`.")
    return serve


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


def _check_command(words: list[str], backend: Backend, file: Path) -> None:
    # A word may be a whole command, as after `sh -c`.
    parts = " ".join(words).split()
    for found in filter(None, map(_SECRET_FLAG.fullmatch, parts)):
        raise UsageError(
            f"{file}: reports show the command, so it takes no {found[1] or found[5]}. "
            f"Give the server its secret in `env`, and matrix its key in {KEY_VARIABLE}."
        )
    known = PLACEHOLDERS + LLAMA_CPP_PLACEHOLDERS * ("LlamaCpp" in f"{backend.target} {backend.spec}")
    names = PLACEHOLDER.findall(" ".join(words))
    for name in (name for name in names if name not in known):
        raise UsageError(f"{file}: serve: {unknown('placeholder', name, known)}")
    if "port" not in names:
        raise UsageError(f"{file}: serve: it has no {{port}}, so matrix could not find the server. Add it.")
    for host in re.findall(r"--host[ =](\S+)", " ".join(parts)):
        if host not in (LOOPBACK, "localhost"):
            raise UsageError(f"{file}: serve: a server listens on loopback only. Write --host {LOOPBACK}.")
