"""Points a script's outputs at its scratch folder, so that it runs although it may write nowhere else."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import TrainingArguments

from runners.backends.script.hosting.view import View
from runners.backends.script.wrapping import around
from runners.base.imports import after_import
from runners.confinement.journal import Event
from runners.confinement.places import caches, opened, real
from runners.confinement.process import Confinement

# The names of arguments that are surely outputs, with `_` between their words. `--checkpoint` may be either.
_OUTPUT = re.compile(
    r"(out|outputs?|save|log)(_?(path|file|to))?"
    r"|(\w+_)?(out|output|save|log|logging|result|metric)s?_?(path|file)"
    r"|(\w+_)?(out|output|save|log|logging|result|cache|ckpt|checkpoint|run|work|exp|experiment|project|dump"
    r"|tensorboard|tb|wandb)s?_?(dir|directory|folder|root|root_dir)"
)
_INPUT_WORDS = {"load", "resume", "init", "from", "input", "pretrained", "base", "ref", "teacher", "held"}


class Outputs:
    def __init__(self, view: View, confinement: Confinement) -> None:
        self._view, self._scratch, self._confinement = view, view.scratch, confinement
        self._allowed, self._caches = [self._scratch, *opened()], list(caches())

    def moved(self, given: str, name: str) -> str:
        """The new folder is empty, since a script would resume from the checkpoints in the real one."""
        path = real(given)
        if path != self._scratch and os.path.lexists(self._view.original(path)):
            path = self._view.original(path)
        allowed = self._allowed + self._caches if "cache" in name.lower() else self._allowed
        is_stream = given.startswith("/dev/std") or (os.path.exists(path) and path.is_char_device())
        is_model = re.search("checkpoint|ckpt", name.lower()) and os.path.exists(path / "config.json")
        if is_stream or is_model or any(map(path.is_relative_to, allowed)):
            return given
        path = self._view.original(path)
        self._confinement.journal.add(Event(kind="moved", path=str(path)))
        return self.stand_in(path)

    def as_written(self, word: str) -> str:
        """A word that names one of the script's outputs, with the path that this was moved to, if it was."""
        name, equals, given = word.rpartition("=")
        ours = self._scratch / "outside" / self._view.original(real(given)).relative_to("/")
        return f"{name}{equals}{ours}" if os.path.exists(ours) and real(given) != self._scratch else word

    def stand_in(self, path: Path) -> str:
        ours = self._scratch / "outside" / path.relative_to("/")
        (ours if os.path.isdir(path) else ours.parent).mkdir(parents=True, exist_ok=True)
        return str(ours)

    def hook_libraries(self) -> None:
        guard = self._confinement.guard

        # The path may come from the script's code or from its config file.
        @around("__post_init__", TrainingArguments)
        def redirect_folders(original: Callable[..., None], arguments: TrainingArguments) -> None:
            for name in ("output_dir", "logging_dir"):
                if folder := getattr(arguments, name, None):
                    setattr(arguments, name, self.moved(os.fspath(folder), name))
            original(arguments)

        # These two write from native code, and name no path when they fail.
        @around("save", torch)
        def check_torch_save(
            original: Callable[..., None], obj: Any, f: Any, *arguments: Any, **options: Any
        ) -> None:
            guard.check(f)
            original(obj, f, *arguments, **options)

        @around("serialize_file", safetensors.torch)
        def check_safetensors_save(
            original: Callable[..., None], tensors: Any, file: Any, *arguments: Any, **options: Any
        ) -> None:
            guard.check(file)
            original(tensors, file, *arguments, **options)

        after_import("datasets")(self._hook_datasets)

    def _hook_datasets(self, datasets: Any) -> None:
        # Its cache goes by a file's path, which in the scratch folder is a new one in each run.
        @around("resolve_pattern", datasets.data_files)
        def name_originals(original: Callable[..., list[str]], *arguments: Any, **options: Any) -> list[str]:
            files = original(*arguments, **options)
            return [str(self._view.original(Path(file))) if os.path.islink(file) else file for file in files]

        # `map` caches its result beside a dataset from `load_from_disk`. No public setting moves that file.
        @around("_get_cache_file_path", datasets.Dataset)
        def redirect_dataset_cache(original: Callable[..., str], *arguments: Any) -> str:
            file = original(*arguments)
            return file if self._confinement.guard.places.allows(real(file)) else self.stand_in(real(file))


def is_output(flag: str) -> bool:
    words = re.findall(r"[a-z0-9]+", flag.lower())
    last = flag.lower().rpartition(".")[2].strip("-+").replace("-", "_")
    return _INPUT_WORDS.isdisjoint(words) and any(map(_OUTPUT.fullmatch, ("_".join(words), last)))
