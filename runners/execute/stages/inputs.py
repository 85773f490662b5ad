"""The stages whose results cells share through the cache: the weights, and an engine's reference."""

from pathlib import Path

from runners.cell import Cell, Model
from runners.execute.attempt import Attempt
from runners.execute.caching.cache import contents_of
from runners.execute.stages import own_model
from runners.jobs.outputs import SUMMARY, ReferenceSummary
from runners.jobs.reference import ReferenceSpec
from runners.jobs.specs import MiniatureJob, ReferenceJob, RestateJob, SilenceJob
from runners.models.checkpoint.files import fingerprint


def prepare_weights(attempt: Attempt) -> None:
    """Draws a miniature's weights, or copies a checkpoint that a loader could not read as it is."""
    if attempt.cell.model.is_own:
        own_model.describe(attempt)
    model, seed = attempt.cell.model, attempt.cell.seed
    key = model.config, model.quantization, files_of(model.but(adapter=None))
    if model.miniature:
        attempt.weights = attempt.cached(
            "miniature", (key, seed), lambda folder: MiniatureJob(folder=folder, model=model, seed=seed)
        )
    elif model.has_wrapped_names or model.whole_depth:
        attempt.weights = attempt.cached(
            "restate", key, lambda folder: RestateJob(folder=folder, model=model)
        )
    elif not model.is_own:
        assert model.folder
        attempt.weights = model.folder
    if model.silenced:
        job = SilenceJob(folder=attempt.work / "silenced", model=model, weights=attempt.weights)
        attempt.launch("silence", job, attempt.reference_site)
        attempt.weights = job.folder


def compute_reference(attempt: Attempt) -> None:
    spec, site, weights = ReferenceSpec.of(attempt.cell), attempt.reference_site, attempt.weights

    def job_in(folder: Path) -> ReferenceJob:
        return ReferenceJob(folder=folder, spec=spec, device=site.device, weights=weights)

    drawn = contents_of(weights) if spec.model.miniature else None
    key = reference_key(attempt.cell), drawn, site.device, site.device_name, site.env
    attempt.reference = attempt.cached("reference", key, job_in)
    attempt.measurement.tf32 = ReferenceSummary.read(attempt.reference / SUMMARY).tf32


def reference_key(cell: Cell) -> object:
    """Cells that agree on it share a reference, on one device."""
    return ReferenceSpec.of(cell), files_of(cell.model)


def files_of(model: Model) -> list[object]:
    """The fingerprints of the user's folders that jobs read. A miniature reads only a model's own code."""
    folders = []
    if model.folder and (model.trust_remote_code or not model.miniature):
        folders.append(model.folder)
    if model.adapter and model.adapter.file:
        folders.append(model.adapter.file.parent)
    return [fingerprint(folder) for folder in folders]
