"""Runs a script in this process, as torchrun or a shell would start it."""

import json
import os
import random
import re
import runpy
import sys
from pathlib import Path

import numpy
import torch

from runners.backends.script.hosting import variables
from runners.backends.script.hosting.outputs import Outputs
from runners.cell import Model
from runners.confinement import process
from runners.declared.commands import SCRIPT_PLACEHOLDERS, fill
from runners.declared.runs import RELOAD
from runners.jobs.specs import ScriptJob
from runners.models.checkpoint.model_folder import store_in_dtype
from runners.models.hf.config import asks_for_noise, is_noise, parse_config

# A path after one of these flags is written to. It stays in the scratch folder, away from the user's own.
_OUTPUT_FLAG = re.compile(r"--?(.*[-_])?(out|output|save|log|logging|cache|ckpt|checkpoint|run)s?([-_].*)?")
_RESUMED_SEED = 1_000_003


def run_script(job: ScriptJob, rank: int, model: Path) -> None:
    cell, scratch = job.cell, job.scratch
    script, confinement = cell.backend.script, process.current()
    assert script and confinement
    store_in_dtype(cell.model, cell.dtype, model)
    if job.keeps_noise and cell.model.miniature and asks_for_noise(cell.model):
        _restore_dropout(cell.model, model / "config.json")
    values = {
        "model": model,
        "scratch": scratch,
        "config": script.folder,
        "dtype": cell.dtype.name,
        "torch_dtype": cell.dtype.torch_name,
        "bf16": str(cell.dtype.name == "bf16").lower(),
        "fp16": str(cell.dtype.name == "fp16").lower(),
        "sp": str(cell.layout.sp).lower(),
        "ranks": cell.layout.num_ranks,
        **cell.layout.model_dump(include={"zero", "dp", "tp", "pp", "cp", "ep", "vp"}),
    }
    assert values.keys() == set(SCRIPT_PLACEHOLDERS)
    filled = fill(script.arguments, values)
    outputs = Outputs(scratch, confinement)
    outputs.hook_libraries()
    sys.argv = [script.program, *outputs.in_arguments(_with_found_paths(filled, script.folder))]
    if job.run == RELOAD:
        sys.argv += map(outputs.as_written, fill(cell.backend.resume_with, values))
    sys.path.insert(0, str(script.folder if script.is_module else Path(script.program).parent))
    if job.is_plain:
        variables.set_as_by_hand()
    else:
        variables.set_as_torchrun()
    # A process that is started again has other random numbers, unless the script restores or seeds them.
    _set_seeds(cell.seed + _RESUMED_SEED if job.run == RELOAD else cell.seed, rank)
    os.chdir(scratch)
    if script.is_module:
        runpy.run_module(script.program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script.program, run_name="__main__")


def _restore_dropout(model: Model, config: Path) -> None:
    """A miniature is saved without it."""
    own = parse_config(model.config, model.folder, model.trust_remote_code).to_dict()
    rates = {field: value for field, value in own.items() if is_noise(field) and isinstance(value, float)}
    config.write_text(json.dumps(json.loads(config.read_bytes()) | rates))


def _with_found_paths(words: list[str], folder: Path) -> list[str]:
    """Make each path in the config folder absolute, since the script starts elsewhere."""
    found, flag = [], ""
    for word in words:
        prefix, value = "", word
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            prefix = flag + equals
        is_input = value and not _OUTPUT_FLAG.fullmatch(flag) and os.path.exists(folder / value)
        found.append(prefix + str(folder / value) if is_input else word)
    return found


def _set_seeds(seed: int, rank: int) -> None:
    """Forked ranks share one random state, and would draw the same data where separate processes do not."""
    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed((1009 * seed + rank) % 2**32)
