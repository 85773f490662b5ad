"""What each engine cannot run, decided from plain traits before anything is launched."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from runners.cell import Reload
from runners.layout import Layout
from runners.traits import Traits
from runners.versions import Need, first_unmet

# The styles of transformers' plan that AutoTP shards as contiguous rows or columns.
_AUTOTP_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce", "embedding_rowwise"}


@dataclass(frozen=True)
class Rules:
    parts: tuple[str, ...]
    obstacles: Callable[[Traits, Layout], Iterator[str]]
    reload_layouts: Callable[[Layout], list[Layout]]  # in order of preference
    reload_obstacle: Callable[[Layout, Layout], str | None]
    restores_optimizer: Callable[[Layout], bool]
    shards_everything: Callable[[Layout], bool] = lambda layout: layout.zero == 3
    needs: Callable[[Traits, Layout], list[Need]] = lambda traits, layout: []
    needs_to_save: Callable[[Layout], list[Need]] = lambda layout: []
    versions: Mapping[str, str] = field(default_factory=dict)  # that the backend's interpreter has

    def why_not(self, backend: str, traits: Traits, layout: Layout) -> str | None:
        if missing := [part for part in layout.parts if part not in self.parts]:
            return f"{backend} has no {missing[0]}"
        if traits.num_layers < layout.pp * layout.vp:
            return f"{traits.num_layers} layers cannot fill {layout.pp * layout.vp} stages"
        if layout.ep > 1 and not traits.moe_layers:
            return "ep needs a model with experts"
        return (
            next(_undivided(traits.num_experts, "experts", "ep", layout), None)
            or next(self.obstacles(traits, layout), None)
            or first_unmet(self.needs(traits, layout), self.versions)
        )

    def reloads(self, traits: Traits, layout: Layout) -> tuple[Reload, ...]:
        others = [other for other in self.reload_layouts(layout) if other != layout]
        usable = [other for other in [*others, layout] if not self.why_not("", traits, other)]
        return tuple(
            Reload(layout=other, restores_optimizer=self.restores_optimizer(layout)) for other in usable
        )

    def replicates(self, traits: Traits, layout: Layout) -> bool:
        copies_weights = layout.dp * layout.cp > 1 and not self.shards_everything(layout)
        return layout.tp > 1 or copies_weights or (layout.pp > 1 and traits.tied)


def _undivided(count: int, things: str, part: str, layout: Layout) -> Iterator[str]:
    if count % getattr(layout, part):
        yield f"{count} {things} do not divide by {part}{getattr(layout, part)}"


def _head_obstacles(traits: Traits, part: str, layout: Layout) -> Iterator[str]:
    """For engines that share a KV head among ranks when there are too few."""
    yield from _undivided(traits.num_heads, "heads", part, layout)
    if getattr(layout, part) % traits.num_kv_heads:
        yield from _undivided(traits.num_kv_heads, "KV heads", part, layout)


def _hf_obstacles(traits: Traits, layout: Layout) -> Iterator[str]:
    if layout.zero in (1, 2):
        yield "hf has only zero3, which is FSDP2"
    if layout.tp > 1 and not traits.tp_styles:
        yield f"transformers has no tensor-parallel plan for {traits.model_type}"
    yield from _undivided(traits.num_heads, "heads", "tp", layout)
    yield from _undivided(traits.num_kv_heads, "KV heads", "tp", layout)
    if layout.ep > 1 and not traits.has_ep_plan:
        yield f"transformers has no expert-parallel plan for {traits.model_type}"
    if layout.ep > 1 and layout.ep % layout.tp:
        yield "transformers needs ep to be a multiple of tp"


def _hf_needs(traits: Traits, layout: Layout) -> list[Need]:
    """What DistributedConfig gained in each release, the latest first."""
    shards = layout.zero == 3 or layout.ep > 1
    firsts = [
        ("tp with dp", "5.23", layout.tp > 1 and layout.dp > 1 and not shards),
        ("tp that does not divide the vocabulary", "5.21", traits.vocab_size % layout.tp > 0),
        ("ep", "5.20", layout.ep > 1),
        ("tp with zero3", "5.18", layout.tp > 1 and shards),
        ("tp", "5.16", layout.tp > 1),
        ("zero3", "5.15", shards),
    ]
    return [Need(f"on hf, {what}", "transformers", release) for what, release, is_used in firsts if is_used]


def _deepspeed_needs(_traits: Traits, layout: Layout) -> list[Need]:
    return [Need("AutoTP from the engine's config", "deepspeed", "0.18.6")] if layout.tp > 1 else []


def _megatron_needs_to_save(layout: Layout) -> list[Need]:
    return [Need("a zero1 checkpoint that can be resharded", "megatron-core", "0.15")] if layout.zero else []


def _megatron_layer_obstacles(traits: Traits, layout: Layout) -> Iterator[str]:
    yield from (f"megatron cannot express {gap}" for gap in traits.megatron_gaps)
    yield from _head_obstacles(traits, "tp", layout)
    for size in traits.mlp_sizes:
        yield from _undivided(size, "MLP units", "tp", layout)
    if traits.moe_layers and layout.tp > 1 and not layout.sp:
        yield "Megatron's experts need sp under tp"


def _megatron_te_obstacles(traits: Traits, layout: Layout) -> Iterator[str]:
    yield from _megatron_layer_obstacles(traits, layout)
    if layout.zero > 1:
        yield "megatron has only zero1, which is its distributed optimizer"


def _megatron_obstacles(traits: Traits, layout: Layout) -> Iterator[str]:
    if layout.cp > 1:
        yield "Megatron's cp needs Transformer Engine, which is the backend megatron_te"
    yield from _megatron_te_obstacles(traits, layout)


def _deepspeed_obstacles(traits: Traits, layout: Layout) -> Iterator[str]:
    if layout.tp > 1 and layout.pp > 1:
        yield "DeepSpeed's AutoTP does not work inside its pipeline"
    if layout.cp > 1 and layout.tp * layout.pp > 1:
        yield "DeepSpeed's Ulysses does not combine with its AutoTP or pipeline"
    if layout.pp > 1 and layout.zero > 1:
        yield "DeepSpeed's pipeline takes no ZeRO stage above 1"
    if layout.tp > 1:
        if not traits.tp_styles or not set(traits.tp_styles) <= _AUTOTP_STYLES:
            yield f"AutoTP has no plain row and column plan for the fused projections of {traits.model_type}"
        if traits.num_kv_heads == 1:
            yield "AutoTP cannot split a single KV head"
    if layout.cp > 1:
        yield from _head_obstacles(traits, "cp", layout)
        if not traits.has_sdpa:
            yield f"Ulysses runs on sdpa here, which cannot express the attention of {traits.model_type}"
        if traits.model_type == "gpt2":
            yield "Ulysses reads num_key_value_heads, which the config of gpt2 does not have"


def _hf_reload_layouts(layout: Layout) -> list[Layout]:
    return [Layout(), Layout(tp=2), Layout(dp=2)]


def _megatron_reload_layouts(layout: Layout) -> list[Layout]:
    swapped = layout.but(tp=layout.pp, pp=layout.tp, vp=1, sp=layout.sp and layout.pp > 1)
    kept = Layout(dp=layout.dp if layout.zero else layout.ep, ep=layout.ep, zero=layout.zero)
    return [swapped, kept, kept.but(pp=2)]


def _megatron_reload_obstacle(saved: Layout, loaded: Layout) -> str | None:
    differing = [part for part in ("zero", "ep") if (part in saved.parts) != (part in loaded.parts)]
    return f"Megatron cannot move optimizer state into or out of {differing[0]}" if differing else None


def _pipeline_reload_layouts(layout: Layout) -> list[Layout]:
    deeper, flat = layout.but(pp=2 * layout.pp), layout.but(pp=1)
    if layout.pp == 1:
        return []
    return [deeper, flat] if deeper.num_ranks <= 4 else [flat]


def _deepspeed_reload_obstacle(saved: Layout, loaded: Layout) -> str | None:
    if saved.pp == 1:
        return None if saved == loaded else "DeepSpeed's engine loads only into the layout that saved"
    if (saved.tp, saved.cp) != (loaded.tp, loaded.cp) or loaded.zero > 1:
        return "DeepSpeed's pipeline reshards only across pp and dp"
    return None


_MEGATRON = Rules(
    parts=("tp", "pp", "vp", "dp", "ep", "cp", "sp", "zero"),
    obstacles=_megatron_obstacles,
    reload_layouts=_megatron_reload_layouts,
    reload_obstacle=_megatron_reload_obstacle,
    restores_optimizer=lambda layout: True,
    needs_to_save=_megatron_needs_to_save,
)
RULES = {
    "hf": Rules(
        parts=("tp", "dp", "ep", "zero"),
        obstacles=_hf_obstacles,
        reload_layouts=_hf_reload_layouts,
        reload_obstacle=lambda saved, loaded: None,
        restores_optimizer=lambda layout: False,
        shards_everything=lambda layout: layout.zero == 3 or layout.ep > 1,  # its ep runs under FSDP2
        needs=_hf_needs,
    ),
    "megatron": _MEGATRON,
    "megatron_te": replace(_MEGATRON, obstacles=_megatron_te_obstacles),
    "deepspeed": Rules(
        parts=("tp", "pp", "dp", "cp", "zero"),
        obstacles=_deepspeed_obstacles,
        reload_layouts=_pipeline_reload_layouts,
        reload_obstacle=_deepspeed_reload_obstacle,
        restores_optimizer=lambda layout: layout.pp == 1,
        needs=_deepspeed_needs,
    ),
    "megatron_deepspeed": Rules(
        parts=("tp", "pp", "dp"),
        obstacles=_megatron_layer_obstacles,
        reload_layouts=_pipeline_reload_layouts,
        reload_obstacle=_deepspeed_reload_obstacle,
        restores_optimizer=lambda layout: False,
    ),
}


def declared_rules(parts: tuple[str, ...], restores_optimizer: bool) -> Rules:
    """For a user's own class: it runs the parts that it lists, and reloads into the layout that saved."""
    return Rules(
        parts=parts,
        obstacles=lambda traits, layout: _undivided(traits.num_heads, "heads", "tp", layout),
        reload_layouts=lambda layout: [],
        reload_obstacle=lambda saved, loaded: None,
        restores_optimizer=lambda layout: restores_optimizer,
    )
