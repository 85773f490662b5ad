"""Finds an adapter's folder, and adds an adapter's parameters to the description of its model."""

import json
from importlib import metadata, util
from pathlib import Path

from matrix.config.files.text import read_text
from matrix.planning.probe import Prober
from runners.cell import Adapter, Model
from runners.errors import UsageError
from runners.jobs.specs import AdapterJob, AdapterParameters
from runners.models.checkpoint.files import refuse_pointer

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def read_adapter(folder: Path) -> tuple[Adapter, str] | None:
    """The adapter in a folder that holds no whole model, and the name of its base."""
    if (folder / "config.json").is_file() or not (path := folder / CONFIG_FILE).is_file():
        return None
    try:
        config = json.loads(read_text(path, 1))
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}.") from None
    if not isinstance(config, dict) or not (base := config.get("base_model_name_or_path")):
        raise UsageError(
            f"{path} has no base_model_name_or_path. Set it to the base model's folder or Hub id."
        )
    if not (folder / WEIGHTS_FILE).is_file():
        raise UsageError(f"{folder} has no {WEIGHTS_FILE}. Save the adapter again with save_pretrained.")
    refuse_pointer(folder / WEIGHTS_FILE)
    return Adapter(config=config, file=folder.absolute() / WEIGHTS_FILE), str(base)


def with_adapter(model: Model, adapter: Adapter, prober: Prober) -> Model:
    if model.obstacle:
        return model
    if model.adapter:
        raise UsageError(f"{model.name} is an adapter already, so it takes no `lora`.")
    if not util.find_spec("peft"):
        raise UsageError("LoRA needs peft. Install it with: pip install peft")
    model = model.but(adapter=adapter)
    versions = [metadata.version(package) for package in ("peft", "transformers")]
    added = prober.cached(AdapterJob(folder=Path(), model=model), versions, AdapterParameters, "adapter.json")
    parameters = model.traits.parameters
    parameters = parameters.but(parameters=parameters.parameters | added.parameters)
    return model.but(traits=model.traits.but(parameters=parameters))
