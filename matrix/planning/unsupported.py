"""Decides, before launch, which checks of a cell are `unsupported`, and what `reload` loads into."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from runners.backends.releases import first_unmet
from runners.backends.spec import BackendSpec, undivided
from runners.cell import Cell, Reload
from runners.check_specs import CHECK_SPECS, CheckSpec
from runners.layout import Layout

_SHORTEST_ROOM = 16  # for prompts of unequal length


@dataclass(frozen=True)
class InstalledBackend:
    """A backend's spec, with the releases that its interpreter has."""

    spec: BackendSpec
    versions: Mapping[str, str]

    def why_not(self, cell: Cell) -> str | None:
        """The first reason why none of the cell can run."""
        return next(self._obstacles(cell), None) or first_unmet(self.spec.needs(cell), self.versions)

    def decide(self, cell: Cell, reload_layout: Layout | None) -> Cell:
        if reason := self.why_not(cell) or self._why_idle(cell):
            return cell.but(unsupported=dict.fromkeys(cell.checks, reason))
        reasons = {
            check: self._why_not_check(CHECK_SPECS[check], cell, reload_layout) for check in cell.checks
        }
        restores = self.spec.restores_optimizer(cell.layout)
        layouts = [reload_layout] if reload_layout else self._reload_layouts(cell)
        return cell.but(
            unsupported=cell.unsupported | {check: reason for check, reason in reasons.items() if reason},
            reloads=tuple(Reload(layout=layout, restores_optimizer=restores) for layout in layouts),
        )

    def _why_idle(self, cell: Cell) -> str | None:
        """`vary` meets every cell of a sweep, so an option that does nothing in one is no mistake."""
        idle = self.spec.idle_options(cell) if cell.backend.varied else {}
        return next(
            (f"{path} has no effect: {idle[path]}" for path in cell.backend.varied if path in idle), None
        )

    def _obstacles(self, cell: Cell) -> Iterator[str]:
        traits, layout, name = cell.model.traits, cell.layout, cell.backend.name
        if cell.model.obstacle:
            yield f"{cell.model.name}: {cell.model.obstacle}"
        yield from (f"{name} has no {part}" for part in layout.parts if part not in self.spec.layout_parts)
        if traits.num_layers < layout.pp * layout.vp:
            yield f"{traits.num_layers} layers cannot fill {layout.pp * layout.vp} stages"
        if layout.ep > 1 and not traits.moe_layers:
            yield "ep needs a model with experts"
        yield from undivided(traits.num_experts, "experts", "ep", layout)
        yield from self.spec.obstacles(cell)
        yield from () if self.spec.runs_itself else _input_obstacles(cell)
        if cell.backend.checkpoint and not self.spec.loads_converted_checkpoints:
            yield f"{name} cannot load a Megatron checkpoint"
        # A text tower is cut under the names of the whole multimodal model, which only our loader finds.
        reads_tower = cell.model.tower_of and (self.spec.reads_model_folder or cell.backend.build)
        if cell.model.whole_depth and not cell.model.miniature and (reads_tower or cell.backend.checkpoint):
            yield f"{name} loads the whole checkpoint itself, so it takes no depth="
        if cell.model.adapter and not self.spec.takes_adapters:
            yield f"{name} takes no adapter"

    def _why_not_check(self, check: CheckSpec, cell: Cell, reload_layout: Layout | None) -> str | None:
        if check.name != "weights" and (reason := _why_no_floor(cell)):
            return reason
        if check.needs_replicas and not self._replicates(cell):
            return f"nothing is replicated at {cell.layout.name}"
        if absent := [method for method in check.methods if method not in self.spec.methods]:
            return f"{cell.backend.name} has no {absent[0]} method"
        if check.needs_layers and not self.spec.reports_layers:
            return f"{cell.backend.name} does not declare reports_layers"
        if check.generates:
            return _why_no_sync(cell) if check.needs_sampler else self._why_not_generate(cell)
        return self._why_not_reload(cell, reload_layout) if check.reloads else None

    def _why_not_generate(self, cell: Cell) -> str | None:
        traits = cell.model.traits
        if cell.layout.dp > 1:
            return "each replica generates alone, so run it without dp"
        if cell.new_tokens + _SHORTEST_ROOM > traits.max_positions:
            return (
                f"{cell.new_tokens} new tokens leave no room for prompts in {traits.max_positions} positions"
            )
        if traits.moe_layers and cell.dtype.num_bytes < 4 and not self.spec.reports_routing:
            return f"near ties flip in 16 bits, and {cell.backend.name} reports no routing; use fp32"
        return self.spec.obstacle_to_generating(cell)

    def _why_not_reload(self, cell: Cell, layout: Layout | None) -> str | None:
        if reason := self.spec.obstacle_to_saving(cell):
            return reason
        if layout and (
            reason := self.spec.reload_obstacle(cell.layout, layout) or self.why_not(cell.but(layout=layout))
        ):
            return f"cannot reload into {layout.name}: {reason}"
        return first_unmet(self.spec.needs_to_save(cell.layout), self.versions)

    def _reload_layouts(self, cell: Cell) -> list[Layout]:
        others = [layout for layout in self.spec.reload_layouts(cell.layout) if layout != cell.layout]
        return [*(layout for layout in others if not self.why_not(cell.but(layout=layout))), cell.layout]

    def _replicates(self, cell: Cell) -> bool:
        layout = cell.layout
        copies_weights = layout.dp * layout.cp > 1 and not self.spec.shards_everything(layout)
        return layout.tp > 1 or copies_weights or (layout.pp > 1 and cell.model.traits.tied)


def _why_no_sync(cell: Cell) -> str | None:
    if not cell.backend.sampler:
        return f"{cell.backend.name} names no sampler"
    return "matrix cannot hand an adapter to a sampler" if cell.model.adapter else None


def _why_no_floor(cell: Cell) -> str | None:
    """A jump that only some correct runs make is noise that one run of the floor cannot measure."""
    traits, is_fp32 = cell.model.traits, cell.dtype.num_bytes == 4
    if traits.moe_layers and not traits.routers and not is_fp32:
        return "near ties flip in 16 bits, and the truth cannot follow this model's routers; use fp32"
    if traits.behaviour.rounds_activations and is_fp32:
        return (
            "the model quantises its activations, so correct fp32 runs differ by rare whole steps; use bf16"
        )
    return None


def _input_obstacles(cell: Cell) -> Iterator[str]:
    spec, layout, max_positions = cell.input, cell.layout, cell.model.traits.max_positions
    if not spec.prompts and spec.length and spec.length > max_positions:
        yield f"{spec.length} tokens are more than the model's {max_positions} positions"
    if spec.batch_size and spec.batch_size < layout.dp:
        yield f"a batch of {spec.batch_size} rows cannot feed dp{layout.dp}; raise batch_size="
    if layout.vp > 1 and spec.microbatches and spec.microbatches % layout.pp:
        yield f"interleaving needs microbatches in multiples of pp, not {spec.microbatches}"
