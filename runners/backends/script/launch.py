"""Runs a script or a launch command in this process, as torchrun or a shell would start it."""

import json
import os
import random
import sys
from contextlib import suppress
from pathlib import Path

import numpy
import torch

from runners.backends.script.fitting.checkpoints import Checkpoints
from runners.backends.script.fitting.libraries import fit_libraries
from runners.backends.script.fitting.settings import Settings
from runners.backends.script.following.children import Children
from runners.backends.script.following.launchers import follow_launchers
from runners.backends.script.following.programs import Programs
from runners.backends.script.hosting import variables
from runners.backends.script.hosting.host import Host
from runners.backends.script.passes.watch import PassWatch
from runners.backends.script.stacks.stack import Stack, prepare_stacks
from runners.cell import Model
from runners.declared.commands import EMPTY_FOLDER, SCRIPT_PLACEHOLDERS, fill
from runners.declared.runs import RELOAD
from runners.models.checkpoint.model_folder import store_in_dtype
from runners.models.hf.config import asks_for_noise, is_noise, parse_config

_RESUMED_SEED = 1_000_003


class Launch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.settings = Settings(host)
        self.programs = Programs(host, self.settings)
        self._checkpoints = Checkpoints(host)
        prepare_stacks(Stack(host, self.settings, self._checkpoints))

    def run(self, watch: PassWatch) -> None:
        host, job, cell = self._host, self._host.job, self._host.job.cell
        store_in_dtype(cell.model, cell.dtype, host.model_folder, host.asks_for_fp32)
        if job.keeps_noise and cell.model.miniature and asks_for_noise(cell.model):
            _restore_dropout(cell.model, host.model_folder / "config.json")
        host.view.make()
        os.chdir(job.scratch)
        Path(EMPTY_FOLDER).mkdir(exist_ok=True)
        if job.run == RELOAD:  # `resume_with` may name what it saved in `{scratch}` by a relative path
            for saved in Path(EMPTY_FOLDER).iterdir():
                with suppress(FileExistsError):
                    Path(saved.name).symlink_to(saved)
        host.outputs.hook_libraries()
        fit_libraries(host, self.settings)
        self._checkpoints.hook()
        follow_launchers(host, self.programs, self.settings)
        Children(host, self.programs, watch).follow()
        if job.is_plain:
            variables.set_as_by_hand()
        else:
            variables.set_as_torchrun()
        # A process that is started again has other random numbers, unless the script restores or seeds them.
        _set_seeds(cell.seed + _RESUMED_SEED if job.run == RELOAD else cell.seed, host.rank)
        self.programs.start(self._words(), is_led=host.script.is_command or bool(host.fit))

    def _words(self) -> list[str]:
        host, cell, script = self._host, self._host.job.cell, self._host.script
        values = {
            "model": host.model_folder,
            "scratch": host.job.scratch / EMPTY_FOLDER,
            "config": script.folder,
            "dtype": cell.dtype.name,
            "torch_dtype": cell.dtype.torch_name,
            "bf16": str(cell.dtype.torch_name == "bfloat16").lower(),
            "fp8": str(cell.dtype.fp8_products).lower(),
            "fp16": str(cell.dtype.name == "fp16").lower(),
            "sp": str(cell.layout.sp).lower(),
            "ranks": cell.layout.num_ranks,
            **cell.layout.model_dump(include={"zero", "dp", "tp", "pp", "cp", "ep", "vp"}),
        }
        assert values.keys() == set(SCRIPT_PLACEHOLDERS)
        python = [] if script.is_command else [sys.executable, *(["-m"] if script.is_module else [])]
        words = [*python, script.program, *fill(script.arguments, values)]
        if host.job.run == RELOAD:
            words += map(host.outputs.as_written, fill(cell.backend.resume_with, values))
        return words


def _restore_dropout(model: Model, config: Path) -> None:
    """A miniature is saved without it."""
    own = parse_config(model.config, model.folder, model.trust_remote_code).to_dict()
    rates = {field: value for field, value in own.items() if is_noise(field) and isinstance(value, float)}
    config.write_text(json.dumps(json.loads(config.read_bytes()) | rates))


def _set_seeds(seed: int, rank: int) -> None:
    """Forked ranks share one random state, and would draw the same data where separate processes do not."""
    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed((1009 * seed + rank) % 2**32)
