"""Finds an adapter's folder, and adds an adapter's parameters to the description of its model."""

from importlib import metadata, util
from pathlib import Path

from matrix.planning.models.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from matrix.planning.probe import Prober
from runners.cell import Adapter, Model
from runners.errors import UsageError
from runners.jobs.specs import AdapterJob, AdapterParameters
from runners.models.checkpoint.files import refuse_pointer


def read_adapter(folder: Path) -> tuple[Adapter, str] | None:
    """The adapter in a folder that holds no whole model, and the name of its base."""
    path = folder / ADAPTER_CONFIG
    if (folder / "config.json").is_file() or not path.is_file():
        return None
    config = read_json(path)
    if not isinstance(config, dict) or not (base := config.get("base_model_name_or_path")):
        raise UsageError(
            f"{path} has no base_model_name_or_path. Set it to the base model's folder or Hub id."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UsageError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter again with save_pretrained.")
    refuse_pointer(folder / ADAPTER_WEIGHTS)
    return Adapter(config=config, file=folder.absolute() / ADAPTER_WEIGHTS), str(base)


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
