"""The job of one rank: build the engine, put it through its phases, and record each."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from runners.backends.plugins import CallWatch, add_plugin_paths, apply_patches, resolve
from runners.backends.protocol import Engine, Setup
from runners.jobs import RankJob, RankReport
from runners.launch.cuda import require_cuda, uses_tf32
from runners.launch.loaded_code import unversioned_code
from runners.launch.staging import STAGED_BACKEND, stage_through_host
from runners.models.batch import Batch
from runners.models.config import load_config
from runners.models.source import Source
from runners.observe.pieces import Kind, Piece
from runners.observe.sink import Sink
from runners.phases import CONTINUED, EVERY_STEP, EXPORTED, FORWARD, INITIAL, TRAINED, phase_file, step_phase

_ELEMENTS_AT_ONCE = 1 << 20


def run(job: RankJob) -> None:
    backend = job.cell.backend
    device = _join_ranks(job)
    add_plugin_paths(backend)
    apply_patches(backend.patches.before_build)
    setup = _make_setup(job, device)
    engine: Engine = resolve(backend.target)(setup)
    # The watch starts after the build, because a call made while a patch is being installed does not show
    # that the model uses the function.
    watch = CallWatch(backend.must_call)
    watch.start()
    # `sys.setprofile` covers only this thread. On a GPU, autograd would run the backward pass on other
    # threads, where the watch would miss calls.
    with torch.autograd.set_multithreading_enabled(not backend.must_call):
        (_reload if job.reload else _exercise)(job, engine, setup)
    report = RankReport(
        engine=getattr(engine, "details", {}),
        called=(*watch.called, *setup.notes.used_hooks),
        code=unversioned_code(),
        notes=tuple(setup.notes.notes),
        objections=setup.notes.objections,
        tf32=uses_tf32(job.device),
    )
    report.write(job.folder / f"rank{dist.get_rank()}.json")
    # Wait for all ranks, because one that exits early would break transfers that its peers still have open.
    dist.barrier()


def _join_ranks(job: RankJob) -> torch.device:
    for name, default in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, default)
    device = _take_gpu() if job.device == "cuda" else torch.device("cpu")
    transport = "nccl" if job.device == "cuda" else "gloo"
    if job.shares_gpus:
        transport = STAGED_BACKEND
        stage_through_host()
    rank, num_ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Ranks on one machine meet through a file, so no free port is needed. Under torchrun they may be on
    # several nodes, and use the store that torchrun provides.
    where: dict[str, object] = {"init_method": "env://"}
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        path = str(job.folder / "store")
        where = {"store": dist.FileStore(path, num_ranks) if num_ranks > 1 else dist.HashStore()}
    dist.init_process_group(
        transport,
        rank=rank,
        world_size=num_ranks,
        timeout=timedelta(days=1),  # the driver enforces the real timeout
        **where,
    )
    torch.manual_seed(job.cell.seed)
    return device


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
        source=Source(job.weights, cell.model.traits.parameters, getattr(torch, cell.dtype.torch_name)),
        batch=Batch.read(job.batch),
        device=device,
        clip=job.clip,
        trains=cell.num_steps > 0,
        is_reloading=job.reload is not None,
        scratch=job.folder / f"scratch{dist.get_rank()}",
    )


def _exercise(job: RankJob, engine: Engine, setup: Setup) -> None:
    cell, recorded = job.cell, job.cell.recorded
    if INITIAL in recorded:
        with _phase(job, INITIAL) as sink:
            sink.pieces += _mismatches(engine.weights(), setup.source)
        if cell.backend.export:
            pairs = resolve(cell.backend.export)(engine.modules)  # type: ignore[attr-defined]
            pieces = (setup.source.piece(name, tensor) for name, tensor in pairs)
            with _phase(job, EXPORTED) as sink:
                sink.pieces += _mismatches(pieces, setup.source)
    if FORWARD in recorded:
        with _phase(job, FORWARD, *recorded[FORWARD]) as sink, torch.no_grad():
            engine.forward(setup.batch, sink)
    for phase in map(step_phase, range(cell.num_steps)):
        with _phase(job, phase, *recorded.get(EVERY_STEP, ()), *recorded.get(phase, ())) as sink:
            engine.train_step(setup.batch, sink)
    if TRAINED in recorded:
        with _phase(job, TRAINED, *recorded[TRAINED]) as sink:
            sink.extend(Kind.WEIGHT, engine.weights())
            sink.extend(Kind.MASTER, engine.weights(master=True))
    if cell.saves_and_reloads:
        job.checkpoint.mkdir(exist_ok=True)
        engine.save(job.checkpoint)
        if cell.reloads[0].restores_optimizer:
            _take_one_more_step(job, engine, setup)


def _reload(job: RankJob, engine: Engine, setup: Setup) -> None:
    for piece in engine.weights():
        values = piece.tensor if piece.held is None else piece.tensor[piece.held]
        if not values.isnan().all():
            raise RuntimeError(f"{piece.name} is not NaN before the load. Build the model from setup.source.")
    engine.load(job.checkpoint)
    with _phase(job, INITIAL, Kind.WEIGHT) as sink:
        sink.extend(Kind.WEIGHT, engine.weights())
    with _phase(job, FORWARD, Kind.LOGITS) as sink, torch.no_grad():
        engine.forward(setup.batch, sink)
    _take_one_more_step(job, engine, setup)


def _take_one_more_step(job: RankJob, engine: Engine, setup: Setup) -> None:
    with _phase(job, CONTINUED, Kind.MASTER) as sink:
        engine.train_step(setup.batch, sink)
        sink.extend(Kind.MASTER, engine.weights(master=True))


@contextmanager
def _phase(job: RankJob, name: str, *kinds: Kind) -> Iterator[Sink]:
    print(f"matrix: phase {name}", flush=True)
    sink = Sink({Kind.ROUTING, *kinds})
    yield sink
    sink.save(phase_file(job.folder, name, dist.get_rank()))
    sink.pieces.clear()


@torch.no_grad()
def _mismatches(pieces: Iterable[Piece], source: Source) -> Iterator[tuple[Kind, Piece]]:
    """Compare each piece with the source checkpoint on this rank, so that no weights need to be saved.

    Each yielded piece keeps its name, offset and shape, but holds only its largest absolute difference.
    """
    # All pieces share one buffer. Allocating one per piece, with the small results allocated in between,
    # fragments the heap and wastes gigabytes.
    buffer = torch.empty(0, dtype=source.dtype)
    for piece in pieces:
        if not piece.tensor.numel():
            continue
        largest = torch.zeros((), dtype=torch.float64)
        if piece.name in source.shapes and piece.fits(source.shapes[piece.name]):
            num_rows = max(1, _ELEMENTS_AT_ONCE // piece.tensor[0].numel())
            for first in range(0, len(piece.tensor), num_rows):
                rows = slice(first, first + num_rows)
                ours = piece.tensor[rows].cpu()
                theirs = buffer.resize_(ours.shape)
                source.fill(Piece(piece.name, theirs, (piece.start[0] + first, *piece.start[1:])))
                if not torch.equal(ours, theirs):
                    difference = (ours.double() - theirs.double()).abs()
                    held = difference if piece.held is None else difference.where(piece.held[rows].cpu(), 0)
                    largest = torch.maximum(largest, held.max())
        yield Kind.MISMATCH, replace(piece, tensor=largest.expand(piece.tensor.shape))
