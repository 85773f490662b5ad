"""The jobs of `sync`, which follow the trainer's: the handover, the sampler, and the trainer's own scores."""

from collections.abc import Callable
from pathlib import Path

from runners.execute.sites import engine_site, reference_site
from runners.jobs.specs import BaseJob, HandoverJob, RankJob, SyncFolders
from runners.launch.launcher import JobFailed
from runners.launch.site import Site

Launch = Callable[[str, BaseJob, Site, int | None], None]


def sync_folders(work: Path) -> SyncFolders:
    return SyncFolders(handover=work / "handover", sampler=work / "sampler", rescored=work / "rescored")


def run_sync(trainer: RankJob, site: Site, launch: Launch) -> RankJob | None:
    """Returns the sampler's job, unless the trainer had nothing right to hand over."""
    cell, folders = trainer.cell, sync_folders(trainer.folder.parent)
    assert trainer.weights
    handover = HandoverJob(
        folder=trainer.folder.parent,
        cell=cell,
        device=trainer.device,
        weights=trainer.weights,
        ranks=trainer.folder,
        handover=folders.handover,
    )
    launch("handover", handover, reference_site(cell, site), None)
    if not folders.handover.exists():
        return None
    sampler = trainer.but(
        folder=folders.sampler, cell=cell.sampler_cell, shares_gpus=False, update=folders.handover
    )
    try:
        launch("sampler", sampler, engine_site(sampler.cell, site), 1)
    except JobFailed as failure:
        raise JobFailed(
            failure.status, f"{failure} (in the sampler {sampler.cell.backend.name})", failure.log
        ) from None
    scorer = cell.but(
        checks=("logits",), unsupported={}, backend=cell.backend.but(checkpoint=None, export=None)
    )
    rescore = trainer.but(
        folder=folders.rescored, cell=scorer, weights=folders.handover, batch=folders.sampler / "batch.json"
    )
    launch("rescore", rescore, engine_site(cell, site), cell.layout.num_ranks)
    return sampler
