"""Reads a backend file's `serve` and `url`. No message repeats either, since it may hold a secret."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from matrix.config.backend.command_words import check_placeholders, command_words
from runners.cell import Backend
from runners.declared.commands import (
    KEY_VARIABLE,
    LLAMA_CPP_PLACEHOLDERS,
    LOOPBACK,
    PLACEHOLDER,
    SERVE_PLACEHOLDERS,
    Serve,
)
from runners.errors import UsageError

SERVER_KEYS = {"serve", "url"}
_SECRET_FLAG = re.compile(
    r"(--([\w-]+[-_])?(api[-_]?keys?|hf[-_]token|password|secret))(=.*)?|(\w*API_KEY)=.*"
)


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
    return keys | {"serve": _read_serve(own["serve"], file)}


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
    is_llama_cpp = "LlamaCpp" in f"{backend.target} {backend.spec}"
    check_placeholders(words, LLAMA_CPP_PLACEHOLDERS if is_llama_cpp else SERVE_PLACEHOLDERS, file, "serve")
    if "port" not in PLACEHOLDER.findall(" ".join(words)):
        raise UsageError(f"{file}: serve: it has no {{port}}, so matrix could not find the server. Add it.")
    for host in re.findall(r"--host[ =](\S+)", " ".join(words)):
        if host not in (LOOPBACK, "localhost"):
            raise UsageError(f"{file}: serve: a server listens on loopback only. Write --host {LOOPBACK}.")
