"""The kinds of backend (an engine, a script, a server), and the keys that each refuses."""

from operator import attrgetter
from pathlib import Path

from matrix.config.backend.commands import check_command
from matrix.config.files.paths import CONF
from matrix.config.files.yaml_file import load_yaml
from runners.cell import Backend
from runners.errors import UsageError

# These act on a model that matrix builds in its own ranks.
_ENGINE_KEYS = ("build", "export", "checkpoint", "lora", "taps", "sampler", "patches.after_build")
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


def check_kind(backend: Backend, file: Path) -> None:
    if backend.objective and not backend.script:
        raise UsageError(f"{file}: `objective` describes the loss of a script, so it needs `script`.")
    if backend.script and backend.target != load_yaml(CONF / "script.yaml")["target"]:
        raise UsageError(f"{file}: `script` stands in place of `extends` and `_target_`. Keep one.")
    if backend.target.startswith("runners.backends.server.") and not (backend.serve or backend.url):
        raise UsageError(f"{file}: a server needs `serve` or `url`.")
    for kind, refused in _REFUSED.items():
        for key, message in refused.items():
            if getattr(backend, kind) and attrgetter(key)(backend):
                raise UsageError(f"{file}: {message.format(key=key)}")
    check_command(backend, file)
