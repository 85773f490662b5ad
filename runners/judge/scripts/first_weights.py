"""Makes a checkpoint of a script's first weights, where it drew some of them itself."""

import json
from pathlib import Path

from safetensors.torch import save_file

from runners.declared.phases import UNTRAINED
from runners.errors import UsageError
from runners.jobs.specs import ReplayJob
from runners.judge.assemble import Malformed, whole
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Kind
from runners.trace.reader import Trace


def write_first_weights(job: ReplayJob, trace: Trace) -> Path:
    """Where ranks differ, the first one's values count, and `weights` names the others."""
    assert trace.model
    recording, drawn = trace.open(UNTRAINED), trace.model.drawn
    source = open_source(job.cell, job.weights, without=drawn)
    tensors = {name: source.read(name) for name in source.tensors.keys() - {*drawn, *source.adapter}}
    described = job.cell.model.traits.parameters
    for name in drawn:
        shape = (described.parameters | described.buffers)[name].shape
        try:
            tensors[name] = whole(recording.pieces(Kind.WEIGHT, name), shape).values.float()
        except Malformed as problem:
            raise UsageError(f"The ranks' parts of {name} do not make up the model's: {problem}.") from None
    folder = job.folder / "first_weights"
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(job.cell.model.config))
    return folder
