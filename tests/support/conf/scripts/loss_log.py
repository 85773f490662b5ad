"""Writes down each loss that a script runs backward from, with matrix or without it.

As a program, it runs again without matrix each script that has left its record in LOSS_LOGS.
"""

import json
import multiprocessing
import os
import random
import runpy
import shutil
import sys
from pathlib import Path

import numpy
import torch


def watch(name="with", most=None):
    folder, backward, losses = Path(os.environ["LOSS_LOG"]), torch.Tensor.backward, []
    rank = os.environ["RANK"]
    if (folder / f"{name}{rank}.json").exists():  # matrix is running the script again, at larger rates
        return

    def logged(loss, *arguments, **options):
        if name == "with" and not losses:
            _keep_command(folder, rank)
        losses.append(loss.item().hex())
        (folder / f"{name}{rank}.json").write_text(json.dumps(losses))
        if len(losses) == most:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            os._exit(0)
        backward(loss, *arguments, **options)

    torch.Tensor.backward = logged


def _keep_command(folder, rank):
    model = sys.argv[sys.argv.index("--model") + 1]
    shutil.copytree(model, folder / f"model{rank}")
    # The script's view of its folder ends with the cell.
    places = {model: str(folder / f"model{rank}"), sys.argv[0]: Path(sys.argv[0]).name}
    if "--output_dir" in sys.argv:
        places[sys.argv[sys.argv.index("--output_dir") + 1]] = str(folder / "output")
    (folder / f"command{rank}.json").write_text(json.dumps([places.get(word, word) for word in sys.argv]))


def _run_alone(folder, rank, num_ranks):
    """With none of matrix's hooks, and only those of its listed changes that reach these scripts."""
    from runners.backends.deepspeed.internals import allow_cpu
    from runners.backends.script.hosting.devices import treat_cpus_as_devices
    from runners.backends.script.wrapping import around
    from runners.models.hf.adapters import reveal_new_adapters

    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": num_ranks, "LOCAL_WORLD_SIZE": num_ranks}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "LOSS_LOG": folder}
    os.environ.update({name: str(value) for name, value in (ranks | address).items()})
    treat_cpus_as_devices()
    allow_cpu("cpu")

    @around("init_process_group", torch.distributed, torch.distributed.device_mesh)
    def _(original, *_arguments, **_options):
        store = torch.distributed.FileStore(str(folder / "store"), num_ranks)
        original("gloo", store=store, rank=rank, world_size=num_ranks)

    @around("__init__", sys.modules["peft"].PeftModel)
    def _(original, wrapper, *arguments, **options):
        original(wrapper, *arguments, **options)
        reveal_new_adapters(wrapper.get_base_model(), 0)

    for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
        set_seed(rank)
    watch("without", len(json.loads((folder / f"with{rank}.json").read_text())))
    sys.argv = json.loads((folder / f"command{rank}.json").read_text())
    sys.argv[0] = str(Path(os.environ["SCRIPTS"], sys.argv[0]))
    sys.path.insert(0, os.environ["SCRIPTS"])
    os.chdir(folder)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    import peft  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401

    for folder in Path(os.environ["LOSS_LOGS"]).iterdir():
        count = len(list(folder.glob("command*.json")))
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=_run_alone, args=(folder, rank, count)) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
