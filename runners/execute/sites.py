"""Where each job of a cell runs, and what its warm parent imports first."""

from dataclasses import replace

from runners.cell import Cell
from runners.launch.gpu import tf32
from runners.launch.site import Site
from runners.traits import OWN


def clean_site(model_types: list[str], like: Site) -> Site:
    """The site of the reference and the judge: no engine is loaded there, and it has at most one GPU."""
    preload = (
        "runners.judge.verdicts",
        "runners.judge.reference.job",
        "runners.judge.scripts.replay",
        "runners.models.describe.job",
        "runners.models.miniature.weights",
        *_modeling(model_types),
    )
    return replace(like, backend=None, preload=preload, gpus=like.gpus[:1])


def reference_site(cell: Cell, like: Site) -> Site:
    site = clean_site([cell.model.traits.model_type], like)
    env = tf32.variables_in(cell.backend.env) if like.device == "cuda" else {}
    if cell.model.adapter or cell.backend.script:  # any script may bring an adapter
        site = replace(site, preload=(*site.preload, "peft"))
    if cell.model.is_own and (cell.backend.python or cell.backend.pip):  # its class may be installed there
        site = replace(site, backend=cell.backend)
    return replace(site, env=env)


def engine_site(cell: Cell, like: Site) -> Site:
    preload = (
        "runners.backends.rank.job",
        *cell.backend.preload,
        *(["peft"] if cell.model.adapter else []),
        *_modeling([cell.model.traits.model_type]),
    )
    return replace(like, backend=cell.backend, preload=preload)


def _modeling(model_types: list[str]) -> list[str]:
    return [
        "runners.starters.warm_transformers",
        *(f"transformers.models.{name}.modeling_{name}" for name in model_types if name != OWN),
    ]
