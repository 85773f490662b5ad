"""Writes the config folder that repeats a check: a backend, a model and a sweep."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from matrix.checking.command import Command
from matrix.running.ownership import not_ours
from runners.base.records import digest, write_atomically
from runners.declared.commands import Fit, escaped
from runners.jobs.survey import Checkpoint
from runners.layout import Layout
from runners.privacy.harmless import is_harmless
from runners.privacy.secrets.declared import reference_to
from runners.privacy.secrets.patterns import is_secret_option, is_secret_variable
from runners.privacy.secrets.values import flag_values, secrets_in
from runners.traits import OWN

BACKEND, SWEEP = "command", "check"
_HEADING = "# Written by matrix.check, which will not replace it once it is edited. {}\n"
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,}")
_SECRET = "MATRIX_SECRET_"


@dataclass(frozen=True)
class Draft:
    """All that is known of the sweep so far."""

    command: Command
    has_real_weights: bool
    checkpoint: Checkpoint | None = None  # without one, the model is the script's own
    layout: Layout = field(default_factory=Layout)
    dtypes: tuple[str, ...] = ("bf16",)
    # Were the rows, the ranks and the microbatches all 2, a loss could be divided by the wrong one.
    fit: Fit = field(default_factory=lambda: Fit(microbatches=3))
    preload: tuple[str, ...] = ()
    is_text_tower: bool = False  # it loads only the text model of a multimodal checkpoint

    @property
    def model(self) -> str:
        """The name of its file, which must hide no shipped model."""
        if not self.checkpoint:
            return OWN
        name = re.sub(r"[^a-z0-9._-]+", "_", Path(self.checkpoint.source).name.lower()).strip("._")
        return f"{name}-{'real' if self.has_real_weights else 'miniature'}"


def write_files(draft: Draft, folder: Path) -> None:
    sweep = {
        "models": [draft.model],
        "backends": [BACKEND],
        "layouts": [draft.layout.name],
        "dtypes": list(draft.dtypes),
    }
    files: dict[str, dict[str, Any]] = {f"backend/{BACKEND}": _backend(draft), f"sweep/{SWEEP}": sweep}
    if draft.checkpoint:
        files[f"model/{draft.model}"] = _model(draft.checkpoint, draft.has_real_weights)
        if draft.is_text_tower:
            files[f"model/{draft.model}"]["text_tower"] = True
    paths = {folder / f"{name}.yaml": fields for name, fields in files.items()}
    require_unedited(folder)
    for path, fields in paths.items():
        body = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1 << 20)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _HEADING.format(digest(body)[:8]) + body)


def require_unedited(folder: Path) -> None:
    patterns = f"backend/{BACKEND}.yaml", f"sweep/{SWEEP}.yaml", "model/*-miniature.yaml", "model/*-real.yaml"
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        heading, _, body = path.read_text(encoding="utf-8", errors="replace").partition("\n")
        if f"{heading}\n" != _HEADING.format(digest(body)[:8]):
            raise not_ours(path)


def needed_variables(folder: Path) -> list[str]:
    """Those that hold the command's secrets."""
    text = (folder / f"backend/{BACKEND}.yaml").read_text(encoding="utf-8")
    return list(dict.fromkeys(re.findall(r"\$\{oc\.env:(\w+)\}", text)))


def _backend(draft: Draft) -> dict[str, Any]:
    command = draft.command
    words = [
        escaped(word.removesuffix(value)) + _without_secrets(escaped(value), flag)
        for word, (flag, value) in zip(command.words, flag_values(command.words), strict=True)
    ]
    env = {name: _as_variable(name, value) for name, value in command.env.items()}
    is_plain = all(shlex.quote(word) == word for word in words)
    fields = {
        "script": " ".join(words) if is_plain else words,
        "folder": ".",
        "fit": draft.fit.model_dump(exclude_none=True),
        "python": command.python and str(command.python),
        "env": env,
        "preload": list(draft.preload),
    }
    return {key: value for key, value in fields.items() if value}


def _model(checkpoint: Checkpoint, has_real_weights: bool) -> dict[str, Any]:
    source = Path(checkpoint.source)
    if source.is_absolute() and source.is_relative_to(Path.cwd()):
        checkpoint = checkpoint.but(source=f"./{source.relative_to(Path.cwd())}")
    fields = checkpoint.model_dump(exclude_none=True)
    return fields if has_real_weights else fields | {"miniature": True, "keep_vocabulary": True}


def _as_variable(name: str, value: str) -> str:
    is_secret = is_secret_variable(name) and not is_harmless(value)
    if not (is_secret or "://" in value or _secrets(value, "")):
        return value
    os.environ[name] = value
    return reference_to(name)


def _without_secrets(value: str, flag: str) -> str:
    """The files are made to be committed, so each secret moves to a variable, which is set for this run."""
    for secret in _secrets(value, flag):
        holders = (name for name, held in os.environ.items() if held == secret)
        unused = f"{_SECRET}{sum(name.startswith(_SECRET) for name in os.environ) + 1}"
        name = next(holders, unused)
        os.environ[name] = secret
        value = value.replace(secret, reference_to(name))
    return value


def _secrets(value: str, flag: str) -> list[str]:
    names_a_column = flag.endswith("key") and re.fullmatch("[a-z_.]+", value)  # as in `--input_key question`
    if is_secret_option(flag) and not (is_harmless(value) or names_a_column):
        return [value]
    is_known = os.path.exists(value) or "revision" in flag
    return secrets_in(value) or ([] if is_known else _RANDOM.findall(value))
