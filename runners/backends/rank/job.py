"""The job of one rank: join the others, build the engine, put it through its phases, and report."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from runners.backends.hooks.call_watch import CallWatch
from runners.backends.hooks.patches import add_plugin_paths, apply_patches
from runners.backends.hooks.triton.interpreter import prepare_interpreter
from runners.backends.hooks.triton.launches import interpreted
from runners.backends.options.idle import note_idle, watch_options
from runners.backends.options.refusals import report_file_mismatches
from runners.backends.protocol import Engine, Setup
from runners.backends.rank.phases import PhaseRunner
from runners.backends.rank.rates import RaisedRates
from runners.base.import_path import resolve
from runners.jobs.outputs import RankReport, report_file
from runners.jobs.specs import CellJob, RankJob, ScriptJob
from runners.launch.gpu.cuda import require_cuda
from runners.launch.gpu.staging import STAGED_BACKEND, stage_through_host
from runners.launch.gpu.tf32 import uses_tf32
from runners.models.batch import Batch
from runners.models.checkpoint.source import open_source
from runners.models.hf.adapters import blank_adapter
from runners.models.hf.config import load_config

_PATIENCE = timedelta(days=1)  # the driver enforces the real timeout


def run(job: RankJob) -> None:
    backend = job.cell.backend
    device = take_device(job)
    join_ranks(job, dist.init_process_group)
    torch.manual_seed(job.cell.seed)
    prepare_interpreter()
    add_plugin_paths(backend)
    apply_patches(backend.patches.before_build)
    setup = _make_setup(job, device)
    report_file_mismatches(setup)
    watch_options(setup)
    rates = RaisedRates(job.cell.recipe)
    engine: Engine = resolve(backend.target)(setup)
    # The watch starts after the build, because a call made while a patch is being installed does not show
    # that the model uses the function.
    watch = CallWatch(backend.must_call)
    watch.start()
    try:
        PhaseRunner(job, engine, setup).run()
    finally:
        if close := getattr(engine, "close", None):
            close()
    rates.require_use()
    note_idle(setup)
    report = RankReport(
        engine=getattr(engine, "details", {}),
        called=(*watch.called, *setup.notes.used_hooks),
        notes=tuple(setup.notes.notes),
        objections=setup.notes.objections,
        doubts=tuple(setup.notes.doubts),
        unread_options=setup.notes.unread_options,
        fusions={name: name in setup.notes.called_kernels for name in setup.notes.fusions},
        interpreted=interpreted(),
        tf32=uses_tf32(job.device),
    )
    report.write(report_file(job.folder, dist.get_rank()))
    # Wait for all ranks, because one that exits early would break transfers that its peers still have open.
    dist.barrier()


def take_device(job: CellJob) -> torch.device:
    for name, default in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, default)
    return _take_gpu() if job.device == "cuda" else torch.device("cpu")


def join_ranks(job: RankJob | ScriptJob, init_process_group: Callable[..., None], asked: str = "") -> None:
    """`asked` is the backend that a script named. It has gloo if the script sends tensors from the host."""
    if job.shares_gpus:
        transport = STAGED_BACKEND
        stage_through_host()
    elif job.device == "cuda":
        transport = "cpu:gloo,cuda:nccl" if "gloo" in asked.lower() else "nccl"
    else:
        transport = "gloo"
    rank, num_ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Ranks on one machine meet through a file, so no free port is needed. Under torchrun they may be on
    # several nodes, and use the store that torchrun provides.
    where: dict[str, object] = {"init_method": "env://"}
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        store = dist.FileStore(str(job.folder / "store"), num_ranks) if num_ranks > 1 else dist.HashStore()
        # torch sets the timeout only of a store that it makes. NCCL waits there at a group's first message.
        store.set_timeout(_PATIENCE)
        where = {"store": store}
    init_process_group(transport, rank=rank, world_size=num_ranks, timeout=_PATIENCE, **where)


def _take_gpu() -> torch.device:
    require_cuda()
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    # DeepSpeed and transformers use LOCAL_RANK as the GPU index, so it must be valid when ranks share GPUs.
    os.environ["LOCAL_RANK"] = str(index)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _make_setup(job: RankJob, device: torch.device) -> Setup:
    cell = job.cell
    return Setup(
        cell=cell,
        layout=job.reload.layout if job.reload else cell.layout,
        config=load_config(cell.model),
        source=open_source(cell, job.weights, blank_adapter(cell.model) if job.reload else None),
        batch=Batch.read(job.batch),
        device=device,
        clip=job.clip,
        trains=cell.num_steps > 0,
        is_reloading=job.reload is not None,
        scratch=job.folder / f"scratch{dist.get_rank()}",
    )
