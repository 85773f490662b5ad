"""Gives the cell's model to a script with no `{model}`, whichever checkpoint it asks for."""

import fnmatch
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import _snapshot_download
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from runners.backends.script.hosting.host import Host
from runners.backends.script.wrapping import RaisedInHook, around
from runners.base.schema import as_list
from runners.confinement.places import real
from runners.declared.runs import SURVEY
from runners.jobs.survey import Checkpoint
from runners.models.checkpoint.files import SINGLE_FILE, has_tokenizer
from runners.recipe import CannotFollow
from runners.traits import OWN

ASKED = "_matrix_checkpoint"  # the attribute of a model with the checkpoint that it stands in for
_OF_THE_SOURCE = ("revision", "subfolder", "variant", "gguf_file", "use_safetensors")
_OF_THE_MODEL = (
    "config.json",
    "generation_config.json",
    "*.safetensors",
    "*.safetensors.index.json",
    "*.bin",
)


class Checkpoints:
    def __init__(self, host: Host) -> None:
        self._host, self._model = host, host.job.cell.model
        cell = host.job.cell
        is_placed = "{model}" in " ".join(host.script.arguments)
        self._is_searching = host.job.run == SURVEY and cell.model.is_own and not cell.model.pickled
        self._replaces = not (is_placed or cell.model.name == OWN)
        self._has_given_weights = False
        self._is_in_tokenizer = False

    def folder_for(self, name: Any, revision: str | None = None, with_weights: bool = True) -> Path | None:
        """The folder that stands in for the checkpoint of that name. None: the script gets the real one."""
        host = self._host
        if not (self._replaces or self._is_searching) or not (asked := self._asked(name, revision)):
            return None
        if not host.survey.checkpoint:
            host.record(checkpoint=asked)
        if self._is_searching:
            raise RaisedInHook(CannotFollow("a run that only finds its checkpoint"))
        self._has_given_weights |= with_weights
        host.starts_from_scratch = not self._has_given_weights
        host.note(f"{host.job.cell.backend.name} asked for {asked.source}, and got the cell's model.")
        return host.model_folder

    def _asked(self, name: Any, revision: str | None) -> Checkpoint | None:
        """None of what the script has saved itself or was given, and of an adapter."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            return None
        name = os.fspath(name)
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if not os.path.exists(path):
            return Checkpoint(source=name, revision=revision)
        config = path if os.path.isfile(path) else path / "config.json"
        if not os.path.exists(config) or real(config).is_relative_to(real(self._host.job.folder.parent)):
            return None
        return Checkpoint(source=str(self._host.view.original(real(config.parent))))

    def hook(self) -> None:
        for owner in (_BaseAutoModelClass, transformers.PreTrainedModel):
            _around_loading(owner, self._load_model)
        if not (self._replaces or self._is_searching):
            return
        for owner in (transformers.AutoConfig, transformers.PreTrainedConfig, transformers.GenerationConfig):
            _around_loading(owner, self._load_config)
        _around_loading(transformers.PreTrainedConfig, self._load_config, "get_config_dict")
        tokenizers = (
            transformers.AutoTokenizer,
            transformers.PreTrainedTokenizerBase,
            transformers.AutoProcessor,
        )
        for owner in tokenizers:
            _around_loading(owner, self._load_tokenizer)
        around("snapshot_download", huggingface_hub, _snapshot_download)(self._download_snapshot)
        around("hf_hub_download", huggingface_hub)(self._download_file)

    def _load_model(self, load: Callable[..., Any], name: Any, *rest: Any, **options: Any) -> Any:
        host, asked = self._host, self._asked(name, options.get("revision"))
        if host.asks_for_fp32:
            options = {key: value for key, value in options.items() if key != "torch_dtype"}
            options["dtype"] = torch.float32
        if host.is_on_cpu and options.get("device_map") not in (None, "cpu", "meta"):
            del options["device_map"]
        if not (folder := self.folder_for(name, options.get("revision"))):
            return load(name, *rest, **options)
        loaded = load(str(folder), *rest, **_without_source(options))
        setattr(loaded[0] if isinstance(loaded, tuple) else loaded, ASKED, asked)
        return loaded

    def _load_config(self, load: Callable[..., Any], name: Any, *rest: Any, **options: Any) -> Any:
        if self._is_in_tokenizer or not (folder := self.folder_for(name, options.get("revision"), False)):
            return load(name, *rest, **options)
        return load(str(folder), *rest, **_without_source(options))

    def _load_tokenizer(self, load: Callable[..., Any], name: Any, *rest: Any, **options: Any) -> Any:
        if self._is_in_tokenizer:
            return load(name, *rest, **options)
        if self._replaces and not self._gets_real_tokenizer(name):
            name, options = str(self._host.model_folder), _without_source(options)
        with self._in_tokenizer():
            return load(name, *rest, **options)

    def _gets_real_tokenizer(self, name: Any) -> bool:
        """The ids of a real tokenizer fit only a model that has kept its vocabulary."""
        folder = Path(os.path.expanduser(name))
        if os.path.isdir(folder) and not self._asked(name, None) and os.path.exists(folder / "config.json"):
            return True  # the script has saved it itself
        has_vocabulary = self._model.keeps_vocabulary or not self._model.miniature
        return has_vocabulary and (not os.path.isdir(folder) or has_tokenizer(folder))

    @contextmanager
    def _in_tokenizer(self) -> Iterator[None]:
        """A tokenizer reads its checkpoint's config, which says nothing of the model that is trained."""
        self._is_in_tokenizer = True
        try:
            yield
        finally:
            self._is_in_tokenizer = False

    def _download_snapshot(self, original: Callable[..., Any], repo_id: str, **options: Any) -> Any:
        allowed = as_list(options.get("allow_patterns")) or ["*"]
        has_weights = any(fnmatch.fnmatch(SINGLE_FILE, pattern) for pattern in allowed)
        wants_model = has_weights or any(fnmatch.fnmatch("config.json", pattern) for pattern in allowed)
        if not (wants_model and (folder := self._hub_folder(repo_id, options, has_weights))):
            return original(repo_id, **options)
        return str(_placed(folder, options.get("local_dir")))

    def _download_file(
        self, original: Callable[..., Any], repo_id: str, filename: str, **options: Any
    ) -> Any:
        is_of_model = any(fnmatch.fnmatch(filename, pattern) for pattern in _OF_THE_MODEL)
        if not (is_of_model and (folder := self._hub_folder(repo_id, options, "config" not in filename))):
            return original(repo_id, filename, **options)
        if not (folder / filename).exists():
            raise FileNotFoundError(f"the cell's model has no {filename}. Its weights are in {SINGLE_FILE}")
        return str(_placed(folder, options.get("local_dir")) / filename)

    def _hub_folder(self, repo_id: str, options: dict[str, Any], with_weights: bool) -> Path | None:
        if self._is_in_tokenizer or options.get("repo_type") not in (None, "model"):
            return None
        return self.folder_for(repo_id, options.get("revision"), with_weights)


def _around_loading(owner: type, wrapper: Callable[..., Any], method: str = "from_pretrained") -> None:
    """`wrapper` gets the class method, bound to the class that it was called on, and its arguments."""
    original = vars(owner)[method].__func__

    def load(kind: type, pretrained_model_name_or_path: Any = None, *rest: Any, **options: Any) -> Any:
        name = options.pop("pretrained_model_name", pretrained_model_name_or_path)
        return wrapper(original.__get__(kind), name, *rest, **options)

    load.__name__, load.__doc__ = original.__name__, original.__doc__
    setattr(owner, method, classmethod(load))


def _without_source(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OF_THE_SOURCE}


def _placed(folder: Path, local_dir: str | Path | None) -> Path:
    if not local_dir:
        return folder
    Path(local_dir).mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        draft = Path(local_dir, f".{file.name}.{os.getpid()}")
        draft.symlink_to(file)
        draft.replace(Path(local_dir, file.name))
    return Path(local_dir)
