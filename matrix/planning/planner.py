"""Resolves and validates every cell before one starts."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from matrix.config.axes import AxisResolver
from matrix.config.backend.kernels import with_kernels
from matrix.config.backend.vary import JOINT, row_matches
from matrix.config.command_line.compose import JobRequest
from matrix.config.files.yaml_file import load_yaml
from matrix.planning.cell.backends import Backends, leave_out
from matrix.planning.cell.batches import Batches
from matrix.planning.cell.file_options import adopt_options_file, file_notes, with_unapplied_options
from matrix.planning.cell.notes import cell_notes
from matrix.planning.cell.training import RecipeFile, follow_declarations, training_notes
from matrix.planning.cell.twin import with_twin
from matrix.planning.models.adapters import with_adapter
from matrix.planning.models.locate import describe_models, locate_model
from matrix.planning.probe import Prober
from matrix.planning.rerun import rerun_arguments
from matrix.planning.sweep.expand import SweepEntry
from matrix.planning.sweep.points import ObstacleOf, Point
from reports.grid import command
from runners.backends.spec import BackendSpec
from runners.base.dotted import merge_options
from runners.base.records import Record
from runners.base.schema import validate
from runners.cell import CHECKS, Adapter, Backend, Cell, Check, Input, Limits, Model
from runners.declared.check_specs import CHECK_SPECS, IDENTICAL
from runners.errors import UsageError, prefixed
from runners.generation import Sampling
from runners.layout import Layout
from runners.models.quantized.formats import has_ragged_blocks
from runners.models.training.trainable import as_declared
from runners.notes import Note, not_tested
from runners.obstacles import Unjudged


class LimitsFile(Record):
    calibrated_on: str
    half: Limits
    fp8: Limits
    fp32: Limits


class Task(Record):
    """A cell, with what its report needs besides the verdicts, such as notes and the command to rerun it."""

    cell: Cell
    arguments: tuple[str, ...]  # of `python -m matrix`
    notes: tuple[Note, ...]
    named_checks: tuple[Check, ...]
    calibrated_on: str

    @property
    def rerun(self) -> str:
        return command(self.arguments)


class Planner:
    """Turns the points of a sweep into cells, for the settings of one job."""

    def __init__(self, request: JobRequest, axes: AxisResolver, prober: Prober) -> None:
        self.settings = request.settings
        self.variant = request.variant
        self.axes = axes
        self.prober = prober
        self.limits = validate(
            LimitsFile, merge_options(self._layered("limits"), self.settings.model_dump()["limits"]), "limits"
        )
        self.recipe_file = validate(RecipeFile, self._layered("recipe"), "recipe")
        self.reload_layout = axes.layout(self.settings.reload_layout) if self.settings.reload_layout else None
        self.backends = Backends(self.settings, axes, prober)
        self._batches = Batches(prober, self.settings.dry_run)
        self._models: dict[str, Model] = {}
        self._adapted: dict[tuple[str, str, str], Model] = {}
        self._input = functools.cache(self._resolve_input)
        self._recipe = functools.cache(functools.partial(self.recipe_file.recipe, lr=self.settings.lr))

    def _layered(self, name: Literal["limits", "recipe"]) -> dict[str, object]:
        """Merges the user's files over the shipped one, so that they need to give only what they change."""
        return functools.reduce(merge_options, map(load_yaml, reversed(self.axes.catalog.files("", name))))

    def plan(self, entries: Mapping[Point, SweepEntry]) -> list[Task]:
        # Dtypes and inputs are validated first, so that a mistake in them is reported before any download.
        for point in entries:
            self.axes.dtype(point.dtype)
            self._input(point.input, point.seed)
        for point in entries:
            self.backends.get(point.backend)
        self._describe([point.model for point in entries])
        covers = Counter(entry.coverage for entry in entries.values())
        return [self._task(point, entry, covers[entry.coverage]) for point, entry in entries.items()]

    def support(self, models: Sequence[str], entry: SweepEntry) -> ObstacleOf:
        """A function that says why no check can run at a point of these models."""
        self._describe(models)

        def obstacle_of(point: Point) -> str | None:
            cell = self._cell(point, entry)
            # Without the row's name, so that one obstacle reads the same in all rows.
            return None if cell.runnable else next(iter(cell.obstacles.values())).replace(point.backend, "")

        return obstacle_of

    def _describe(self, models: Sequence[str]) -> None:
        names = [name for name in dict.fromkeys(models) if name not in self._models]
        located = [locate_model(name, self.axes.catalog, self.settings) for name in names]
        self._models |= describe_models(located, self.settings, self.prober)

    def _resolve_input(self, name: str, seed: int) -> Input:
        sizes = {key: getattr(self.settings, key) for key in ("batch_size", "length", "microbatches")}
        spec = self.axes.input(name).drawn(seed, self.settings.column, **sizes)
        return spec.but(long_row=None) if self.settings.length else spec

    def _with_sampler(self, cell: Cell) -> Cell:
        checks = [check for check in cell.runnable if CHECK_SPECS[check].needs_sampler]
        if not (checks and cell.backend.sampler):
            return cell
        with prefixed(f"Backend {cell.backend.name}: sampler"):
            sampler, installed = self.backends.get(self.axes.one_row(cell.backend.sampler), is_tested=False)
            layout = self.axes.layout(cell.backend.sampler_layout)
        sampler = leave_out(cell.but(backend=sampler), ()).backend.but(checkpoint=None)
        cell = cell.but(sampler=sampler, sampler_layout=layout, updates=self.settings.updates)
        reason = installed.decide(cell.sampler_cell, None).obstacles.get("decode")
        if sampler.lora is not None or cell.sampler_cell.autocasts != cell.autocasts:
            reason = Unjudged(
                "a sampler must hold its weights as the trainer does, with no `lora` or other `autocast`"
            )
        if has_ragged_blocks(cell.model, layout.num_ranks):
            reason = reason or Unjudged("the sampler's loader would get wrong scales for these fp8 blocks")
        method = "update_adapter" if cell.sampler_cell.model.adapter else "update_weights"
        if method not in installed.spec.methods:
            reason = Unjudged(f"{sampler.name} has no {method} method")
        return cell.with_obstacles(dict.fromkeys(checks, reason)) if reason else cell

    def _with_lora(self, model: Model, backend: Backend) -> Model:
        if backend.lora is None:
            return model
        key = model.name, model.traits.model_type, backend.name
        if key not in self._adapted:
            with prefixed(f"Backend {backend.name} on {model.name}"):
                self._adapted[key] = with_adapter(model, Adapter(config=backend.lora), self.prober)
        return self._adapted[key]

    def _task(self, point: Point, entry: SweepEntry, num_in_cover: int) -> Task:
        settings = self.settings
        _, installed = self.backends.get(point.backend)
        cell = self._batches.with_size(self._cell(point, entry))
        cell = self._with_twin(cell, point, entry)
        notes = [*cell_notes(cell, installed), *file_notes(cell), *training_notes(cell, settings.lr)]
        if settings.without:
            which = " and ".join(side.backend.name for side in (cell, cell.twin) if side)
            notes.append(not_tested(f"{which} ran without {', '.join(settings.without)}."))
        if entry.coverage:
            notes.append(entry.coverage.note(num_in_cover))
        named = entry.checks if entry.names_checks else ()
        return Task(
            cell=cell,
            arguments=rerun_arguments(cell, settings, self.axes.catalog.config_dirs),
            notes=tuple(notes),
            named_checks=(*named, IDENTICAL) if settings.against else named,
            calibrated_on=self._calibrated_on(cell),
        )

    def _calibrated_on(self, cell: Cell) -> str:
        """A calibration with no cell in fp8 leaves that dtype its shipped limits."""
        *own, _shipped = self.axes.catalog.files("", "limits")
        is_shipped = cell.dtype.fp8_products and not any("fp8" in load_yaml(file) for file in own)
        return "cpu" if is_shipped else self.limits.calibrated_on

    def _cell(self, point: Point, entry: SweepEntry, is_tested: bool = True) -> Cell:
        settings = self.settings
        dtype = self.axes.dtype(point.dtype)
        backend, installed = self.backends.get(point.backend, is_tested)
        spec = self._input(point.input, point.seed)
        layout = self.axes.layout(point.layout)
        model = _as_tested(self._models[point.model], spec, installed.spec, layout)
        checks = tuple(check for check in entry.checks if check != IDENTICAL)
        named = checks if entry.names_checks else ()
        checks = named or _usual_checks(checks, backend, installed.spec)
        steps = settings.steps
        if backend.sampler and any(CHECK_SPECS[check].needs_sampler for check in checks):
            # Reading an engine's weights gathers them, so `step` needs one that no update follows.
            steps = max(steps, settings.updates + any(CHECK_SPECS[check].judges_updates for check in checks))
        cell = Cell(
            model=self._with_lora(model, backend),
            dtype=dtype,
            layout=layout,
            backend=backend,
            input=spec,
            checks=checks,
            new_tokens=settings.new_tokens,
            sampling=Sampling(temperature=settings.temperature, top_p=settings.top_p, top_k=settings.top_k),
            seed=point.seed,
            steps=steps,
            recipe=self._recipe(model.miniature, steps),
            limits=getattr(self.limits, dtype.precision),
            tolerances={**entry.tolerances, **settings.tolerances},
            expected_failures=dict(entry.expected_failures) if settings.known_faults else {},
            variant=f"{self.variant} seed={point.seed}".strip() if entry.is_one_of_seeds else self.variant,
            dump=settings.dump,
            trust_pickles=settings.trust_pickles,
        )
        if not installed.spec.runs_itself:
            with prefixed(f"Backend {backend.name} on {model.name}"):
                cell = as_declared(cell, installed.spec.keeps_adapters_in_fp32)
        cell = leave_out(adopt_options_file(cell, installed.spec), settings.without or (), is_tested)
        cell = follow_declarations(cell, installed.spec, self._recipe(model.miniature, steps, small_eps=True))
        cell = with_unapplied_options(cell)
        cell = cell.but(backend=with_kernels(cell.backend, installed.spec.more_packages(cell)))
        return self._with_sampler(installed.decide(cell, self.reload_layout, named))

    def _with_twin(self, cell: Cell, point: Point, entry: SweepEntry) -> Cell:
        if not self.settings.against:
            if IDENTICAL in entry.checks:
                raise UsageError("The check identical needs a backend to compare with. Add against=BACKEND.")
            return cell
        with prefixed("against"):
            typed = self.axes.canonical("backend", self.settings.against)
            is_itself = JOINT not in typed and row_matches(point.backend, typed)
            name = point.backend if is_itself else self.axes.one_row(typed)
            same_checks = replace(entry, checks=cell.checks, names_checks=True)
            twin = self._cell(point._replace(backend=name), same_checks, is_tested=False)
        return with_twin(cell, twin)


def _as_tested(model: Model, spec: Input, backend: BackendSpec, layout: Layout) -> Model:
    """A multimodal model is its text tower, unless it gets pictures or stands for a command's checkpoint."""
    stands_in = backend.runs_itself and model.keeps_vocabulary and layout.cp == 1
    is_whole = backend.takes_pictures and (spec.pictures or stands_in)
    return model.with_vision if is_whole and model.with_vision else model.but(with_vision=None)


def _usual_checks(given: tuple[Check, ...], backend: Backend, spec: BackendSpec) -> tuple[Check, ...]:
    if "generate" in spec.methods and "forward" not in spec.methods:
        return ("decode",)
    checks = given or CHECKS
    return (*checks, "sync") if backend.sampler and "sync" not in checks else checks
