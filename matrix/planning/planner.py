"""Resolves and validates every cell before one starts."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from matrix.config.axes import Axes
from matrix.config.compose import Request
from matrix.config.yaml_file import load_yaml
from matrix.planning.adapters import with_adapter
from matrix.planning.checkpoint_folder import locate_checkpoint
from matrix.planning.file_options import adopt_options_file, file_notes
from matrix.planning.models import describe_models, locate_model
from matrix.planning.probe import Prober
from matrix.planning.rerun import rerun_command
from matrix.planning.sweep import Entry, Point
from matrix.planning.training import RecipeFile, follow_declarations, training_notes
from matrix.planning.unsupported import InstalledBackend
from runners.adaptation import as_declared
from runners.backends.releases import Need, first_unmet
from runners.backends.spec import BackendSpec, spec_of
from runners.cell import Adapter, Backend, Cell, Check, Declarations, Input, Limits, Model
from runners.check_specs import CHECK_SPECS
from runners.errors import UsageError
from runners.execute.known_faults import merge_options
from runners.jobs import InspectJob
from runners.launch.launcher import Site
from runners.records import Record
from runners.schema import validate

_USUAL_TOKENS = 256


class LimitsFile(Record):
    calibrated_on: str
    half: Limits
    fp32: Limits


class Task(Record):
    """A cell, with what its report needs besides the verdicts, such as notes and the command to rerun it."""

    cell: Cell
    rerun: str
    notes: tuple[str, ...]
    named_checks: tuple[Check, ...]
    calibrated_on: str


class Planner:
    def __init__(self, request: Request, axes: Axes, prober: Prober) -> None:
        self.settings, self.variant, self.axes, self.prober = request.settings, request.variant, axes, prober
        self.limits = validate(
            LimitsFile, merge_options(self._layered("limits"), self.settings.model_dump()["limits"]), "limits"
        )
        self.recipe_file = validate(RecipeFile, self._layered("recipe"), "recipe")
        self.reload_layout = axes.layout(self.settings.reload_layout) if self.settings.reload_layout else None
        self._backend = functools.cache(self._resolve_backend)
        self._adapted: dict[tuple[str, str], Model] = {}
        self._input = functools.cache(self._resolve_input)
        self._recipe = functools.cache(
            functools.partial(self.recipe_file.recipe, steps=self.settings.steps, lr=self.settings.lr)
        )

    def _layered(self, name: Literal["limits", "recipe"]) -> dict[str, object]:
        """Merges the user's files over the shipped one, so that they need to give only what they change."""
        return functools.reduce(merge_options, map(load_yaml, reversed(self.axes.catalog.files("", name))))

    def plan(self, entries: Mapping[Point, Entry]) -> list[Task]:
        # Dtypes and inputs are validated first, so that a mistake in them is reported before any download.
        for point in entries:
            self.axes.dtype(point.dtype), self._input(point.input)
        backends = {name: self._backend(name) for name in dict.fromkeys(point.backend for point in entries)}
        names = dict.fromkeys(point.model for point in entries)
        located = [locate_model(name, self.axes.catalog, self.settings) for name in names]
        models = describe_models(located, self.settings.trust_remote_code, self.prober)
        return [
            self._task(point, entry, models[point.model], *backends[point.backend])
            for point, entry in entries.items()
        ]

    def _resolve_backend(self, name: str) -> tuple[Backend, InstalledBackend]:
        backend = self.axes.backend(name)
        if checkpoint := self.settings.checkpoint or backend.checkpoint:
            backend = backend.but(checkpoint=locate_checkpoint(checkpoint))
        versions = self.prober.versions(backend)
        try:
            if not backend.spec:
                # This comes first because, with too old a transformers, inspecting the class fails at import.
                _require_usable_releases(BackendSpec(), versions)
                backend = self._with_declarations(backend)
            _require_usable_releases(spec := spec_of(backend), versions)
        except UsageError as error:
            raise UsageError(f"Backend {name}: {error}") from None
        return backend, InstalledBackend(spec, versions)

    def _with_declarations(self, backend: Backend) -> Backend:
        site = Site(backend=backend, preload=("runners.backends.rank", *backend.preload))
        job = InspectJob(folder=Path(), backend=backend)
        declared = self.prober.fresh(job, site, Declarations, "declarations.json")
        return backend.but(spec=declared.spec, declared=declared)

    def _resolve_input(self, name: str) -> Input:
        typed = {key: getattr(self.settings, key) for key in ("batch_size", "length", "microbatches")}
        spec = self.axes.input(name).but(**{key: value for key, value in typed.items() if value})
        if spec.length == 1:
            raise UsageError("A row of one token has nothing to predict. Set length to 2 or more.")
        return spec

    def _with_sampler(self, cell: Cell) -> Cell:
        checks = [check for check in cell.runnable if CHECK_SPECS[check].needs_sampler]
        if not (checks and (name := cell.backend.sampler)):
            return cell
        try:
            sampler, installed = self._backend(self.axes.canonical("backend", name))
        except UsageError as error:
            raise UsageError(f"Backend {cell.backend.name}: sampler: {error}") from None
        cell = cell.but(sampler=sampler.but(checkpoint=None))
        reason = installed.decide(cell.sampler_cell, None).unsupported.get("decode")
        if sampler.lora is not None or cell.sampler_cell.autocasts != cell.autocasts:
            reason = "a sampler must hold its weights as the trainer does, with no `lora` or other `autocast`"
        if "update_weights" not in installed.spec.methods:
            reason = f"{sampler.name} has no update_weights method"
        return cell.but(unsupported=cell.unsupported | dict.fromkeys(checks, reason)) if reason else cell

    def _with_lora(self, model: Model, backend: Backend) -> Model:
        if backend.lora is None:
            return model
        if (key := (model.name, backend.name)) not in self._adapted:
            try:
                self._adapted[key] = with_adapter(model, Adapter(config=backend.lora), self.prober)
            except UsageError as error:
                raise UsageError(f"Backend {backend.name} on {model.name}: {error}") from None
        return self._adapted[key]

    def _task(
        self, point: Point, entry: Entry, model: Model, backend: Backend, installed: InstalledBackend
    ) -> Task:
        settings, dtype = self.settings, self.axes.dtype(point.dtype)
        cell = Cell(
            model=self._with_lora(model, backend),
            dtype=dtype,
            layout=self.axes.layout(point.layout),
            backend=backend,
            input=self._input(point.input),
            checks=entry.checks if entry.names_checks else _usual_checks(entry, backend, installed.spec),
            new_tokens=settings.new_tokens,
            seed=settings.seed,
            steps=settings.steps,
            recipe=self._recipe(model.miniature),
            limits=self.limits.fp32 if dtype.num_bytes == 4 else self.limits.half,
            tolerances={**entry.tolerances, **settings.tolerances},
            expected_failures=dict(entry.expected_failures),
            variant=self.variant,
            dump=settings.dump,
            trust_pickles=settings.trust_pickles,
        )
        if not installed.spec.runs_itself:
            try:
                cell = as_declared(cell, installed.spec.keeps_adapters_in_fp32)
            except UsageError as error:
                raise UsageError(f"Backend {backend.name} on {model.name}: {error}") from None
        cell = adopt_options_file(cell, installed.spec)
        cell = follow_declarations(cell, installed.spec, self._recipe(model.miniature, small_eps=True))
        cell = self._with_sampler(installed.decide(cell, self.reload_layout))
        return Task(
            cell=cell,
            rerun=rerun_command(cell, settings, self.axes.catalog.config_dirs),
            notes=(*_notes(cell, installed), *file_notes(cell), *training_notes(cell, settings.lr)),
            named_checks=entry.checks if entry.names_checks else (),
            calibrated_on=self.limits.calibrated_on,
        )


def _usual_checks(entry: Entry, backend: Backend, spec: BackendSpec) -> tuple[Check, ...]:
    if "generate" in spec.methods and "forward" not in spec.methods:
        return ("decode",)
    return (*entry.checks, "sync") if backend.sampler and "sync" not in entry.checks else entry.checks


def _require_usable_releases(spec: BackendSpec, versions: Mapping[str, str]) -> None:
    needs = [Need("matrix", package, release) for package, release in spec.oldest_releases.items()]
    if reason := first_unmet(needs, versions):
        raise UsageError(f"{reason}. Upgrade it, or name another interpreter in `python`.")


def _notes(cell: Cell, installed: InstalledBackend) -> tuple[str, ...]:
    model, spec, notes = cell.model, cell.input, []
    if (
        model.full_size
        and cell.runnable
        and (reason := installed.why_not(cell.but(model=model.but(traits=model.full_size))))
    ):
        where = f"{cell.layout.name} on {cell.backend.name}"
        notes.append(f"At full size, {model.name} would not run at {where}: {reason}.")
    if model.tower_of:
        notes.append(
            f"{model.name} is a multimodal model ({model.tower_of}). Only its text tower was tested."
        )
    if model.traits.recurrent_layers and spec.rows == "packed" and cell.runnable:
        notes.append(
            f"{model.name} has recurrent layers. Unless a kernel is told where documents end, "
            "their state crosses from one packed document to the next."
        )
    if spec.batch_size and spec.length and spec.batch_size * spec.length < _USUAL_TOKENS:
        notes.append(
            f"The batch has fewer than {_USUAL_TOKENS} tokens, so its ratios are noisier than usual."
        )
    if cell.tolerances:
        notes.append(f"{', '.join(cell.tolerances)}: judged by a fixed atol and rtol, not by the floor.")
    return tuple(notes)
