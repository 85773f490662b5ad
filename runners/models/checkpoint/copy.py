"""The job that copies a checkpoint without its wrappers' prefixes, and cut to its first `depth` blocks.

`from_pretrained` only warns of a name that it does not know, and leaves that weight random.
"""

import json
import shutil

from safetensors import safe_open
from safetensors.torch import save_file

from runners.errors import UsageError
from runners.jobs.specs import RestateJob
from runners.models.checkpoint.files import INDEX, SINGLE_FILE, is_within, weight_files
from runners.models.hf.wrapped_names import unwrapped_key
from runners.models.quantized.formats import FIELD

# Tokenizers, chat templates and a model's own code.
_COPIED = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def run(job: RestateJob) -> None:
    model = job.model
    assert model.folder
    depth = model.traits.num_layers if model.whole_depth else None
    for path in model.folder.iterdir():
        if path.suffix in _COPIED and path.name != INDEX and path.is_file():
            shutil.copyfile(path, job.folder / path.name)
    if depth:
        stored_as = {FIELD: model.quantization} if model.quantization else {}
        (job.folder / "config.json").write_text(json.dumps(model.config | stored_as))
    shards: dict[str, str] = {}
    for path in weight_files(model.folder, depth):
        file = safe_open(path, "pt")
        tensors = {}
        for key in file.keys():  # noqa: SIM118 (not a dict)
            name = unwrapped_key(key)
            if name in shards:
                raise UsageError(f"{model.folder} stores {name} twice, under two prefixes. Remove one.")
            if is_within(name, depth):
                tensors[name] = file.get_tensor(key)
                shards[name] = path.name
        save_file(tensors, job.folder / path.name, metadata={"format": "pt"})
    if not (job.folder / SINGLE_FILE).exists():
        (job.folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
