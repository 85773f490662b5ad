"""Decides, before launch, which checks of a cell are `unsupported`, and what `reload` loads into."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from runners.backends.support import RULES, Rules, declared_rules
from runners.cell import Cell, Check, Reload
from runners.faults import FAULT_TRAITS
from runners.jobs import Abilities
from runners.layout import Layout
from runners.versions import first_unmet

_NEEDED_METHODS: dict[Check, tuple[str, ...]] = {
    "weights": ("weights",),
    "loss": ("train_step",),
    "grads": ("train_step",),
    "replicas": ("train_step", "weights"),
    "step": ("train_step", "weights"),
    "reload": ("train_step", "weights", "save", "load"),
}


@dataclass(frozen=True)
class Support:
    """Of one backend."""

    name: str
    rules: Rules
    missing: dict[Check, str]

    @classmethod
    def shipped(cls, name: str, rules: str, versions: Mapping[str, str]) -> "Support":
        return cls(name, replace(RULES[rules], versions=versions), {})

    @classmethod
    def declared(cls, name: str, abilities: Abilities, versions: Mapping[str, str]) -> "Support":
        if abilities.rules:
            return cls.shipped(name, abilities.rules, versions)
        missing = {
            check: f"{name} has no {absent[0]} method"
            for check, methods in _NEEDED_METHODS.items()
            if (absent := [method for method in methods if method not in abilities.methods])
        }
        if not abilities.reports_layers:
            missing["layers"] = f"{name} does not declare reports_layers"
        return cls(name, declared_rules(abilities.layout_parts, abilities.restores_optimizer), missing)

    def decide(self, cell: Cell, reload_layout: Layout | None) -> tuple[dict[Check, str], tuple[Reload, ...]]:
        traits, layout = cell.model.traits, cell.layout
        if (
            reason := self.rules.why_not(self.name, traits, layout)
            or _input_obstacle(cell, layout)
            or _hook_obstacle(cell)
        ):
            return dict.fromkeys(cell.checks, reason), ()
        reasons = dict(self.missing)
        if not self.rules.replicates(traits, layout):
            reasons["replicas"] = f"nothing is replicated at {layout.name}"
        reloads = tuple(
            each for each in self.rules.reloads(traits, layout) if not _input_obstacle(cell, each.layout)
        )
        if reload_layout:
            reloads = (
                Reload(layout=reload_layout, restores_optimizer=self.rules.restores_optimizer(layout)),
            )
            obstacle = self.rules.reload_obstacle(layout, reload_layout) or self.rules.why_not(
                self.name, traits, reload_layout
            )
            if obstacle := obstacle or _input_obstacle(cell, reload_layout):
                reasons["reload"] = f"cannot reload into {reload_layout.name}: {obstacle}"
        if unmet := first_unmet(self.rules.needs_to_save(layout), self.rules.versions):
            reasons["reload"] = unmet
        return {check: reasons[check] for check in cell.checks if check in reasons}, reloads


def _input_obstacle(cell: Cell, layout: Layout) -> str | None:
    spec, traits = cell.input, cell.model.traits
    if not spec.prompts and spec.length and spec.length > traits.max_positions:
        return f"{spec.length} tokens are more than the model's {traits.max_positions} positions"
    if cell.backend.rules == "megatron_te" and (reason := _transformer_engine_obstacle(cell, layout)):
        return reason
    if spec.batch_size and spec.batch_size < layout.dp:
        return f"a batch of {spec.batch_size} rows cannot feed dp{layout.dp}; raise batch_size="
    if layout.vp > 1 and spec.microbatches and spec.microbatches % layout.pp:
        return f"interleaving needs microbatches in multiples of pp, not {spec.microbatches}"
    return None


def _transformer_engine_obstacle(cell: Cell, layout: Layout) -> str | None:
    if FAULT_TRAITS["masked"](cell):
        return (
            "megatron_te runs Transformer Engine's causal attention, which takes no packing or left padding"
        )
    if layout.cp > 1 and cell.dtype.num_bytes == 4:
        return "Transformer Engine's cp needs flash or fused attention, and those take only bf16 and fp16"
    passes_in_a_ring = cell.backend.options.get("cp_comm_type") in (None, "p2p")
    if layout.cp > 1 and passes_in_a_ring and FAULT_TRAITS["window"](cell):
        return "Transformer Engine's cp takes a sliding window only with the option cp_comm_type: a2a"
    return None


def _hook_obstacle(cell: Cell) -> str | None:
    """A hook that the backend has no place for must not be passed over in silence."""
    backend = cell.backend
    if backend.checkpoint and backend.rules not in ("megatron", "megatron_te"):
        return f"{backend.name} cannot load a Megatron checkpoint"
    in_pipeline = backend.rules == "megatron_deepspeed" or (
        backend.rules == "deepspeed" and cell.layout.pp > 1
    )
    if backend.build and in_pipeline:
        return "DeepSpeed's pipeline builds its own stages, so it takes no `build`"
    return None
