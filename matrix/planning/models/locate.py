"""Finds each model of a sweep, and has it described."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from matrix.config.catalog import Catalog
from matrix.config.files.paths import CONF, beside
from matrix.config.files.yaml_file import load_yaml
from matrix.config.settings import Settings
from matrix.planning.models import hub
from matrix.planning.models.adapters import read_adapter, with_adapter
from matrix.planning.models.model_folder import ADAPTER_CONFIG, checkpoint_inside, read_config, stored_keys
from matrix.planning.probe import Prober
from runners.base.records import Record
from runners.base.schema import validate
from runners.cell import Adapter, Model
from runners.errors import UsageError, unknown
from runners.jobs.specs import DescribeJob, Description
from runners.models.checkpoint.files import fingerprint, weight_files, without_kernels
from runners.models.hf.wrapped_names import unwrapped_key
from runners.models.quantized import formats
from runners.traits import OWN, Traits


class ModelFile(Record):
    description: str | None = None
    source: str | None = None  # a folder or a Hub id
    revision: str | None = None
    config: dict[str, Any] | None = None  # a Hugging Face config; with no source, it defines a miniature
    miniature: bool = False  # shrink it, whatever the command line says
    keep_vocabulary: bool = False  # its miniature has the real tokenizer, and as many tokens
    text_tower: bool = False  # a multimodal model is never run whole


@dataclass(frozen=True)
class Located:
    name: str
    config: dict[str, Any]
    folder: Path | None
    has_weights: bool
    shrink: bool
    adapter: Adapter | None = None
    has_wrapped_names: bool = False
    remarks: tuple[str, ...] = ()
    is_own: bool = False
    keeps_vocabulary: bool = False
    is_text_tower: bool = False
    quantization: dict[str, Any] | None = None


def locate_model(name: str, catalog: Catalog, settings: Settings) -> Located:
    if name == OWN and not catalog.name_of("model", name) and not os.path.isdir(name):
        return Located(name, {}, None, has_weights=True, shrink=False, is_own=True)
    spec = _model_file(name, catalog)
    remarks = []
    if spec.source and (inner := checkpoint_inside(Path(spec.source))):
        spec = spec.but(source=str(inner))
        remarks.append(f"{name} holds one checkpoint, {inner}, which was taken.")
    located = _locate_with_adapter(name, spec, catalog, settings)
    config = without_kernels(located.config)
    if config != located.config:
        remarks.append(f"The config of {name} names a kernel, which was left out. A backend chooses its own.")
    if located.has_wrapped_names:
        remarks.append(
            f"The tensors of {name} have names with `_orig_mod.` or `module.`, and were read without."
        )
    quantization = formats.quantization_of(config)
    if quantization and located.shrink:
        remarks.append(f"{name} is quantized, and its miniature is not.")
    is_dequantized = quantization and not (located.shrink or formats.unread_format(quantization))
    return replace(
        located,
        config=formats.without_quantization(config) if is_dequantized else config,
        quantization=quantization if is_dequantized else None,
        remarks=tuple(remarks),
        keeps_vocabulary=spec.keep_vocabulary and located.shrink,
        is_text_tower=spec.text_tower,
    )


def _locate_with_adapter(name: str, spec: ModelFile, catalog: Catalog, settings: Settings) -> Located:
    if not (spec.source and (found := read_adapter(Path(spec.source)))):
        return _locate(name, spec, catalog, settings)
    adapter, base = found
    # Its base is often named relative to where it was trained.
    nearby = (folder / base for folder in (Path(), *Path(spec.source).absolute().parents[:2]))
    source = next((str(folder) for folder in nearby if (folder / "config.json").is_file()), base)
    try:
        located = _locate(
            name, spec.but(source=source, revision=adapter.config.get("revision")), catalog, settings
        )
    except UsageError as error:
        raise UsageError(f"{name} is an adapter for {base}, by its {ADAPTER_CONFIG}. {error}") from None
    # A miniature has other shapes, so it gets an adapter of the same kind with weights of its own.
    return replace(located, adapter=adapter if located.has_weights else adapter.but(file=None))


def _locate(name: str, spec: ModelFile, catalog: Catalog, settings: Settings) -> Located:
    shrink = settings.miniature or spec.miniature
    if not spec.source:
        assert spec.config
        # A shipped miniature is small already.
        shrink = shrink and not is_shipped_miniature(name, catalog)
        return Located(name, spec.config, None, has_weights=False, shrink=shrink)
    needs_weights = not shrink and not settings.dry_run
    if os.path.isdir(spec.source):
        folder = Path(spec.source).absolute()
    elif spec.config and not needs_weights:
        return Located(name, spec.config, None, has_weights=not shrink, shrink=shrink)
    elif _is_hub_id(spec.source):
        folder = hub.fetch_config(spec.source, spec.revision)
        needs_weights = needs_weights and not _is_refused(read_config(folder))
        hub.fetch(spec.source, folder.name, needs_weights, settings.trust_remote_code, settings.depth)
        if spec.keep_vocabulary:
            hub.fetch_tokenizer(spec.source, folder.name)
    else:
        raise _not_found(spec.source, catalog)
    config = read_config(folder)
    is_read = needs_weights or (not shrink and os.path.isdir(spec.source))
    is_wrapped = is_read and any(key != unwrapped_key(key) for key in stored_keys(folder, settings.depth))
    if is_read and not _is_refused(config):
        formats.scaled_weights(folder, weight_files(folder, settings.depth))  # raises if a scale is missing
    return Located(name, config, folder, not shrink, shrink, has_wrapped_names=is_wrapped)


def _is_refused(config: dict[str, Any]) -> bool:
    """Whether describing will refuse its quantization, so that its weights need not be fetched or read."""
    quantization = formats.quantization_of(config)
    return bool(quantization and formats.unread_format(quantization))


def describe_models(located: Sequence[Located], settings: Settings, prober: Prober) -> dict[str, Model]:
    """The models by name. One that is refused costs only its own cells. If all are refused, it raises."""
    refusals: dict[str, str] = {}

    def describe(found: Located) -> Model:
        if found.is_own:
            return Model(name=OWN, config={}, traits=Traits.blank(OWN), miniature=False, is_own=True)
        runs_own_code = settings.trust_remote_code and "auto_map" in found.config
        try:
            description = _describe(found, runs_own_code, settings.depth, prober)
        except UsageError as error:
            refusals[found.name] = f"Model {found.name}: {error}"
            description = Description.of_untestable(found.config, str(error).rstrip("."))
        if found.is_text_tower:
            description = description.but(with_vision=None)
        model = as_model(found, description, runs_own_code)
        if model.with_vision and not (model.obstacle and model.with_vision.obstacle):
            refusals.pop(found.name, None)  # an adapter may fit only one of the two
        return model

    def as_model(found: Located, description: Description, runs_own_code: bool) -> Model:
        whole = description.with_vision and as_model(found, description.with_vision, runs_own_code)
        model = Model(
            name=found.name,
            miniature=not found.has_weights,
            folder=found.folder,
            keeps_vocabulary=found.keeps_vocabulary,
            trust_remote_code=runs_own_code,
            has_wrapped_names=found.has_wrapped_names,
            remarks=found.remarks,
            quantization=found.quantization,
            **dict(description) | {"with_vision": whole},
        )
        try:
            return with_adapter(model, found.adapter, prober) if found.adapter else model
        except UsageError as error:
            refusals[found.name] = f"Model {found.name}: {error}"
            return model.but(obstacle=str(error).rstrip("."))

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        models = {model.name: model for model in pool.map(describe, located)}
    if refusals and len(refusals) == len(models):
        raise UsageError(min(refusals.values()))
    return models


def _describe(located: Located, runs_own_code: bool, depth: int | None, prober: Prober) -> Description:
    job = DescribeJob(
        folder=Path(),
        config=located.config,
        checkpoint=located.folder if runs_own_code else None,
        shrink=located.shrink,
        keeps_vocabulary=located.keeps_vocabulary,
        depth=depth,
        trust_remote_code=runs_own_code,
    )
    depends_on = metadata.version("transformers"), fingerprint(job.checkpoint) if job.checkpoint else None
    return prober.cached(job, depends_on, Description, "description.json")


def is_shipped_miniature(name: str, catalog: Catalog) -> bool:
    return CONF in catalog.file("model", name).parents and not _model_file(name, catalog).source


def _model_file(name: str, catalog: Catalog) -> ModelFile:
    if not catalog.name_of("model", name):
        source = os.path.expanduser(name)
        if "/" not in name and not os.path.isdir(source):
            raise unknown("model", name, [*catalog.names("model"), OWN], "A Hub id has the form owner/name.")
        return ModelFile(source=source)
    path = catalog.file("model", name)
    spec = validate(ModelFile, load_yaml(path), path)
    if not spec.source and not spec.config:
        raise UsageError(f"{path}: give a `source` (a folder or a Hub id), or the `config` of a miniature.")
    if spec.source and (folder := beside(path, spec.source)).is_dir():
        return spec.but(source=str(folder))
    return spec


def _is_hub_id(source: str) -> bool:
    """Whether it is a name or owner/name. If `owner` is a local folder, it is taken for a mistyped path."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)) and not os.path.exists(
        source.partition("/")[0]
    )


def _not_found(source: str, catalog: Catalog) -> UsageError:
    path = Path(source)
    if os.path.isfile(source):
        return UsageError(f"{source} is a file. Give the checkpoint's folder: {path.parent}.")
    nearby = []
    if os.path.isdir(path.parent):
        nearby = [str(other.parent) for other in path.parent.glob("*/config.json")]
    return unknown("checkpoint folder", source, nearby or catalog.names("model"))
