"""ms-swift: a miniature takes no weights from ModelScope, which is not told of the run either."""

import os
from collections.abc import Callable
from typing import Any

from runners.backends.script.stacks.stack import Stack
from runners.backends.script.wrapping import around
from runners.base.imports import after_import


def prepare(stack: Stack) -> None:
    # Adapters are downloaded by the same function, from other modules.
    @after_import("swift.model.model_meta")
    def give_cells_model(registry: Any) -> None:
        @around("safe_snapshot_download", registry)
        def find_folder(original: Callable[..., str], name: str, **options: Any) -> str:
            has_weights = options.get("download_model", True)
            folder = stack.checkpoints.folder_for(_on_hugging_face(name, registry), None, has_weights)
            return str(folder) if folder else original(name, **options)

    @after_import("swift.trainers.mixin")
    def keep_from_modelscope(trainers: Any) -> None:
        # That call sends the run's settings along.
        trainers.check_local_model_is_latest = lambda *_arguments, **_options: None


def _on_hugging_face(name: str, registry: Any) -> str:
    """matrix reads the config and the tokenizer there, where the model may have another id."""
    if os.path.exists(name):
        return name
    groups = (group for family in registry.MODEL_MAPPING.values() for group in family.model_groups)
    twins = (model.hf_model_id for group in groups for model in group.models if model.ms_model_id == name)
    return next(filter(None, twins), name)
