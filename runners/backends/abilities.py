"""The job that reads what a user's backend class can do, since the driver cannot import it."""

from runners.backends.plugins import add_plugin_paths, resolve
from runners.errors import UsageError
from runners.jobs import Abilities, InspectJob

_METHODS = ("forward", "train_step", "weights", "save", "load")


def run(job: InspectJob) -> None:
    add_plugin_paths(job.backend)
    engine = resolve(job.backend.target)
    if not isinstance(engine, type) or not callable(getattr(engine, "forward", None)):
        raise UsageError(f"{job.backend.target} is not a class with a forward(batch, sink) method.")
    Abilities(
        rules=getattr(engine, "rules", None),
        methods=tuple(name for name in _METHODS if callable(getattr(engine, name, None))),
        layout_parts=tuple(getattr(engine, "layout_parts", ())),
        reports_layers=getattr(engine, "reports_layers", False),
        restores_optimizer=getattr(engine, "restores_optimizer", False),
    ).write(job.folder / "abilities.json")
