"""The job that reads what a backend's class declares, since the driver cannot import the class."""

from runners.backends.hooks.patches import add_plugin_paths
from runners.backends.spec import ENGINE_METHODS, SAMPLER_METHODS, BackendSpec
from runners.base.import_path import resolve
from runners.cell import Declarations
from runners.errors import UsageError
from runners.jobs.specs import InspectJob


def run(job: InspectJob) -> None:
    add_plugin_paths(job.backend)
    engine = resolve(job.backend.target)
    methods = tuple(
        name for name in ENGINE_METHODS + SAMPLER_METHODS if callable(getattr(engine, name, None))
    )
    if not isinstance(engine, type) or {"forward", "generate"}.isdisjoint(methods):
        raise UsageError(
            f"{job.backend.target} is not a class with a forward(batch, sink) or a generate method."
        )
    Declarations(
        spec=_name_of_spec(engine),
        methods=methods,
        layout_parts=tuple(getattr(engine, "layout_parts", ())),
        reports_layers=getattr(engine, "reports_layers", False),
        restores_optimizer=getattr(engine, "restores_optimizer", False),
    ).write(job.folder / "declarations.json")


def _name_of_spec(engine: type) -> str | None:
    if hasattr(engine, "rules"):
        raise UsageError(
            f"{engine.__name__} sets `rules`, which was removed. Set `spec` to a spec class in its place, "
            "such as runners.backends.megatron.spec.MegatronSpec."
        )
    # A subclass may use the name `spec` for something else, such as a layer spec of Megatron's.
    for spec in (vars(ancestor).get("spec") for ancestor in engine.__mro__):
        if isinstance(spec, type) and issubclass(spec, BackendSpec):
            return f"{spec.__module__}:{spec.__qualname__}"
    return None
