"""Decides, before launch, which checks are `unsupported` or `unjudged`, and what `reload` loads into."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from matrix.planning.cell.precision import precision_obstacles
from runners.backends.releases import first_unmet
from runners.backends.spec import BackendSpec, undivided
from runners.cell import Cell, Check, Reload
from runners.declared.check_specs import CHECK_SPECS, CheckSpec
from runners.layout import Layout
from runners.models.miniature import config_names
from runners.obstacles import Unjudged, UnjudgedIfNamed, reworded

_SHORTEST_ROOM = 16  # for prompts of unequal length


@dataclass(frozen=True)
class InstalledBackend:
    """A backend's spec, with the releases that its interpreter has."""

    spec: BackendSpec
    versions: Mapping[str, str]

    def obstacle(self, cell: Cell) -> str | None:
        """The first reason why none of the cell can run."""
        return next(self._obstacles(cell), None) or first_unmet(self.spec.needs(cell), self.versions)

    def obstacle_at_full_size(self, cell: Cell) -> str | None:
        return self.obstacle(cell.but(model=cell.model.but(traits=cell.model.full_size)))

    def decide(self, cell: Cell, reload_layout: Layout | None, named: Collection[Check] = ()) -> Cell:
        if reason := self._obstacle_as_shrunk(cell) or self._idle_option_obstacle(cell):
            return cell.with_obstacles(dict.fromkeys(cell.checks, reason))
        reasons = {}
        for check in cell.checks:
            reason = self._check_obstacle(CHECK_SPECS[check], cell, reload_layout)
            if isinstance(reason, UnjudgedIfNamed) and check in named:
                reason = Unjudged(reason)
            if reason:
                reasons[check] = reason
        restores = self.spec.restores_optimizer(cell.layout)
        layouts = [reload_layout] if reload_layout else self._reload_layouts(cell)
        reloads = tuple(Reload(layout=layout, restores_optimizer=restores) for layout in layouts)
        return cell.with_obstacles(reasons).but(reloads=reloads)

    def _obstacle_as_shrunk(self, cell: Cell) -> str | None:
        """What stops only a model's miniature is no limit of the engine."""
        reason = self.obstacle(cell)
        if isinstance(reason, Unjudged):
            return reason
        if reason and cell.model.full_size and not self.obstacle_at_full_size(cell):
            return Unjudged(f"in the miniature, {reason}; the model itself runs there, with miniature=false")
        return reason

    def _idle_option_obstacle(self, cell: Cell) -> str | None:
        """`vary` meets every cell of a sweep, so an option that does nothing in one is no mistake."""
        idle = self.spec.idle_options(cell) if cell.backend.varied else {}
        for path in cell.backend.varied:
            if path in idle:
                return reworded(idle[path], f"{path} has no effect: {idle[path]}")
        return None

    def _obstacles(self, cell: Cell) -> Iterator[str]:
        layout, name = cell.layout, cell.backend.name
        yield from (f"{name} has no {part}" for part in layout.parts if part not in self.spec.layout_parts)
        if cell.model.obstacle:
            yield Unjudged(f"{cell.model.name}: {cell.model.obstacle}")
        if not cell.model.is_own:
            yield from _depth_obstacles(cell)
        elif not self.spec.runs_itself:
            yield f"{name} is no script, so it has no model of its own"
        if cell.input.pictures:
            yield from self._picture_obstacles(cell)
        yield from undivided(cell.model.traits.num_experts, "experts", "ep", layout)
        yield from self.spec.obstacles(cell)
        yield from precision_obstacles(cell, self.spec)
        if not self.spec.runs_itself:
            yield from _input_obstacles(cell)
        if cell.backend.checkpoint and not self.spec.loads_converted_checkpoints:
            yield f"{name} cannot load a Megatron checkpoint"
        # A text tower is cut under the names of the whole multimodal model, which only our loader finds.
        reads_tower = cell.model.tower_of and (self.spec.reads_model_folder or cell.backend.build)
        if cell.model.whole_depth and not cell.model.miniature and (reads_tower or cell.backend.checkpoint):
            yield Unjudged(f"{name} loads the whole checkpoint itself, so it takes no depth=")
        if cell.model.adapter and not self.spec.takes_adapters:
            yield f"{name} takes no adapter"

    def _picture_obstacles(self, cell: Cell) -> Iterator[str]:
        model, spec = cell.model, cell.input
        alone = "; column= takes the text alone" if spec.prompts else ""
        if model.tower_of and not self.spec.takes_pictures:
            yield Unjudged(f"matrix gives {cell.backend.name} no pictures{alone}")
        elif model.tower_of:
            yield Unjudged(f"matrix does not know the vision tower of {model.tower_of}{alone}")
        elif not (model.traits.vision or spec.prompts):
            yield f"{model.name} has no vision tower"
        elif model.traits.vision and spec.rows == "packed":
            yield Unjudged("matrix does not pack rows with pictures")

    def _check_obstacle(self, check: CheckSpec, cell: Cell, reload_layout: Layout | None) -> str | None:
        if check.needs_replicas and not self._replicates(cell):
            return f"nothing is replicated at {cell.layout.name}"
        if absent := [method for method in check.methods if method not in self.spec.methods]:
            return self._lacking(f"{cell.backend.name} has no {absent[0]} method")
        if check.needs_layers and not self.spec.reports_layers:
            return self._lacking(f"{cell.backend.name} does not declare reports_layers")
        if check.name != "weights" and (reason := _floor_obstacle(cell)):
            return reason
        if check.generates:
            return _sync_obstacle(cell) if check.needs_sampler else self._generation_obstacle(cell)
        return self._reload_obstacle(cell, reload_layout) if check.reloads else None

    def _lacking(self, reason: str) -> str:
        """A class may fall short of its engine. A script or a server is all that there is."""
        is_whole = self.spec.runs_itself or "forward" not in self.spec.methods
        return reason if is_whole else UnjudgedIfNamed(reason)

    def _generation_obstacle(self, cell: Cell) -> str | None:
        traits = cell.model.traits
        if cell.layout.dp > 1:
            return "each replica generates alone, so run it without dp"
        if cell.dtype.fp8_products:
            return Unjudged("matrix judges no generation in fp8")
        if traits.vision:
            return Unjudged("matrix generates from text alone; choose an input with no pictures")
        if cell.new_tokens + _SHORTEST_ROOM > traits.max_positions:
            return Unjudged(
                f"{cell.new_tokens} new tokens leave no room for prompts in {traits.max_positions} "
                "positions; lower new_tokens="
            )
        if traits.moe_layers and cell.dtype.num_bytes < 4 and not self.spec.reports_routing:
            name = cell.backend.name
            return Unjudged(f"near ties flip in 16 bits, and {name} reports no routing; use fp32")
        return self.spec.obstacle_to_generating(cell)

    def _reload_obstacle(self, cell: Cell, layout: Layout | None) -> str | None:
        if reason := self.spec.obstacle_to_saving(cell):
            return reason
        if layout:
            reason = self.spec.reload_obstacle(cell.layout, layout) or self.obstacle(cell.but(layout=layout))
            if reason:
                return reworded(reason, f"cannot reload into {layout.name}: {reason}")
        return first_unmet(self.spec.needs_to_save(cell.layout), self.versions)

    def _reload_layouts(self, cell: Cell) -> list[Layout]:
        others = [layout for layout in self.spec.reload_layouts(cell.layout) if layout != cell.layout]
        return [*(layout for layout in others if not self.obstacle(cell.but(layout=layout))), cell.layout]

    def _replicates(self, cell: Cell) -> bool:
        layout = cell.layout
        copies_weights = layout.dp * layout.cp > 1 and not self.spec.shards_everything(layout)
        return layout.tp > 1 or copies_weights or (layout.pp > 1 and cell.model.traits.tied)


def _sync_obstacle(cell: Cell) -> str | None:
    return None if cell.backend.sampler else f"{cell.backend.name} names no sampler"


def _floor_obstacle(cell: Cell) -> str | None:
    """A jump that only some correct runs make is noise that one run of the floor cannot measure."""
    traits, is_fp32 = cell.model.traits, cell.dtype.num_bytes == 4
    if traits.moe_layers and not traits.routers and not is_fp32:
        return Unjudged(
            "near ties flip in 16 bits, and the truth cannot follow this model's routers; use fp32"
        )
    if traits.behaviour.rounds_activations and is_fp32:
        return Unjudged(
            "the model quantises its activations, so correct fp32 runs differ by rare whole steps; use bf16"
        )
    return None


def _depth_obstacles(cell: Cell) -> Iterator[str]:
    """What the model lacks only since `depth` has cut it is no limit of the engine."""
    traits, whole_depth = cell.model.traits, cell.model.whole_depth
    num_stages = cell.layout.pp * cell.layout.vp
    if traits.num_layers < num_stages:
        reason = f"{traits.num_layers} layers cannot fill {num_stages} stages"
        yield Unjudged(f"{reason}; raise depth=") if whole_depth and whole_depth >= num_stages else reason
    if cell.layout.ep > 1 and not traits.moe_layers:
        if whole_depth and config_names.first_among(traits.config.values, config_names.EXPERTS):
            yield Unjudged("ep needs a layer with experts; raise depth=")
        else:
            yield "ep needs a model with experts"


def _input_obstacles(cell: Cell) -> Iterator[str]:
    spec, layout, max_positions = cell.input, cell.layout, cell.model.traits.max_positions
    if not spec.prompts and spec.length and spec.length > max_positions:
        yield f"{spec.length} tokens are more than the model's {max_positions} positions"
    if spec.batch_size and spec.batch_size < layout.dp:
        yield Unjudged(f"a batch of {spec.batch_size} rows cannot feed dp{layout.dp}; raise batch_size=")
    if layout.vp > 1 and spec.microbatches and spec.microbatches % layout.pp:
        yield f"interleaving needs microbatches in multiples of pp, not {spec.microbatches}"
