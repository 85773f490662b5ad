"""What the backends on Megatron's own schedule can run."""

from collections.abc import Iterator, Mapping
from typing import Any

from runners.backends.megatron.families import FAMILIES
from runners.backends.megatron.flags.read import NEEDS_QUANTISING_LAYERS, read_flags
from runners.backends.megatron.settings.fp8 import fp8_obstacles
from runners.backends.megatron.settings.idle import LOCAL, TRANSFORMER_ENGINE, claims, idle_rules
from runners.backends.megatron.settings.losses import scheduled_objective
from runners.backends.megatron.settings.muon import PACKAGES, muon_obstacles, uses_muon
from runners.backends.megatron.settings.recipe import declared_recipe
from runners.backends.megatron.settings.rope import main_rope
from runners.backends.megatron.settings.translate import find_gaps, is_hybrid, transformer_settings
from runners.backends.releases import Need
from runners.backends.rules.idle import idle_among, without_peers
from runners.backends.spec import ALL_METHODS, BackendSpec, undivided, undivided_heads
from runners.base.dotted import without_paths
from runners.cell import Cell
from runners.jobs.footprint import makes_update
from runners.layout import Layout
from runners.obstacles import Unjudged
from runners.options_file import FileOptions, OptionsFile
from runners.recipe import Objective, Recipe
from runners.traits import Traits

# Before megatron-core 0.13, `get_gpt_decoder_block_spec` has no `vp_stage` argument, which we always pass.
OLDEST_RELEASES = {**BackendSpec.oldest_releases, "megatron-core": "0.13"}


def layer_obstacles(cell: Cell) -> Iterator[str]:
    """Yield the reasons why Megatron's layers cannot run the cell, whichever engine schedules them."""
    traits = cell.model.traits
    layout = cell.layout
    if gaps := list(find_gaps(traits)):
        yield from map(_gap_as_obstacle, gaps)
        return
    if cell.autocasts:
        yield "Megatron holds its weights in the cell's dtype, so it has no autocast"
    settings = transformer_settings(traits)
    yield from undivided_heads(cell, "tp")
    for size in (*traits.mlp_sizes, settings.get("moe_shared_expert_intermediate_size", 0)):
        yield from undivided(size, "MLP units", "tp", layout)
    if traits.moe_layers and layout.tp > 1 and not layout.sp:
        yield "Megatron's experts need sp under tp"
    yield from undivided(settings.get("linear_num_key_heads", 0), "key heads of the delta net", "tp", layout)
    kv_latent = settings.get("kv_lora_rank", 0) + settings.get("qk_pos_emb_head_dim", 0)
    for size in (settings.get("q_lora_rank") or 0, kv_latent):
        yield from undivided(size, "latent channels", "tp", layout)
    if settings.get("attention_output_gate") and layout.tp > traits.num_kv_heads:
        yield "Megatron's gated attention cannot replicate KV heads"
    if "wide_qk_norms" in FAMILIES[traits.model_type].edits and layout.tp > 1:
        yield "Megatron has no QK-norm that spans the heads of several tp ranks"
    if traits.recurrent_layers and cell.input.needs_mask:
        yield _why_no_mask(traits)
    yield from undivided(settings.get("mamba_num_groups", 0), "groups of Mamba's heads", "tp", layout)
    if is_hybrid(traits) and layout.vp > 1:
        yield "Megatron's MambaModel has no vp"
    if cell.backend.checkpoint and (what := beyond_plain_layers(traits)):
        yield Unjudged(f"a Megatron checkpoint cannot be checked against a model with {what}")


def _why_no_mask(traits: Traits) -> str:
    if is_hybrid(traits):  # with causal-conv1d and Transformer Engine, it takes packed rows
        return Unjudged("matrix gives Megatron's Mamba no packing or left padding")
    return "Megatron's gated delta net takes no packing or left padding"


def _gap_as_obstacle(gap: str) -> str:
    if isinstance(gap, Unjudged):
        return Unjudged(f"matrix has no Megatron mapping for {gap}")
    return f"megatron cannot express {gap}"


def beyond_plain_layers(traits: Traits) -> str | None:
    """What the model needs besides Megatron's stock layer spec and its plain RoPE, if anything."""
    if family := FAMILIES.get(traits.model_type):
        if family.edits:
            return f"the layers of {traits.model_type}"
        if main_rope(traits).get("rope_type") == "yarn":
            return "YaRN"
    return None


def layer_needs(cell: Cell) -> list[Need]:
    traits = cell.model.traits
    needs = []
    family = FAMILIES.get(traits.model_type)
    of_recent_layers = {"experimental_attention_variant", "moe_shared_expert_gate", "is_hybrid_model"}
    if family and of_recent_layers & family.constants.keys():
        needs.append(Need(f"on Megatron, {traits.model_type}", "megatron-core", "0.16"))
    # Earlier releases clamp at 7 whatever the config says, so a correct Megatron would differ from the truth.
    if traits.model_type == "gpt_oss" and traits.config.values.get("swiglu_limit", 7) != 7:
        truth = Unjudged("a truth for gpt-oss with a swiglu_limit other than 7")
        needs.append(Need(truth, "transformers", "5.19"))
    return needs


def idle_layer_options(cell: Cell, options: Mapping[str, Any], layer_spec: str = LOCAL) -> dict[str, str]:
    """The idle options that planning can find. One that needs a GPU is left for the ranks to refuse."""
    reducing = without_peers("overlap_grad_reduce bucket_size average_in_collective", cell.layout)
    return idle_among(claims(cell, options), [*idle_rules(cell, options, layer_spec, on_cpu=False), reducing])


class MegatronSpec(BackendSpec):
    clip_option = "clip_grad"
    layout_parts = ("tp", "pp", "vp", "dp", "ep", "cp", "sp", "zero")
    reports_layers = True
    methods = ALL_METHODS
    loads_converted_checkpoints = True
    oldest_releases = OLDEST_RELEASES
    _layer_spec = LOCAL

    def obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.layout.zero > 1:
            yield "megatron has only zero1, which is its distributed optimizer"
        if cell.objective.prediction_depth and cell.layout.pp > 1 and cell.model.traits.tied:
            yield Unjudged("under pp, Megatron's sharded_state_dict raises for a tied prediction head")
        reasons = [*self._attention_obstacles(cell), *layer_obstacles(cell), *muon_obstacles(cell)]
        # Where Megatron has no such thing, there is nothing left to judge.
        yield from sorted(reasons, key=lambda reason: isinstance(reason, Unjudged))

    def _attention_obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.layout.cp > 1:
            yield "Megatron's cp needs Transformer Engine, which is the backend megatron_te"

    def needs(self, cell: Cell) -> list[Need]:
        predicting = Need(Unjudged("a truth for multi-token prediction"), "megatron-core", "0.16")
        return layer_needs(cell) + ([predicting] if cell.objective.prediction_depth else [])

    def more_packages(self, cell: Cell) -> tuple[str, ...]:
        family = FAMILIES.get(cell.model.traits.model_type)
        of_muon = PACKAGES if uses_muon(cell) and cell.num_steps else ()
        return (*(family.packages if family else ()), *of_muon)

    def idle_options(self, cell: Cell) -> dict[str, str]:
        return idle_layer_options(cell, cell.backend.options, self._layer_spec)

    def file_options(self, cell: Cell, file: OptionsFile) -> FileOptions:
        return read_flags(cell, file)

    def recipe(self, cell: Cell) -> Recipe:
        return declared_recipe(cell)

    def objective(self, cell: Cell) -> Objective:
        return scheduled_objective(cell)

    def needs_to_save(self, layout: Layout) -> list[Need]:
        need = Need("a zero1 checkpoint that can be resharded", "megatron-core", "0.15")
        return [need] if layout.zero else []

    def obstacle_to_generating(self, cell: Cell) -> str | None:
        if cell.model.traits.recurrent_layers and not is_hybrid(cell.model.traits):
            return "Megatron's gated delta net raises when it is given an inference context"
        if part := next((part for part in ("vp", "sp", "cp") if part in cell.layout.parts), None):
            return Unjudged(f"matrix's generation loop for Megatron takes no {part}")
        return None

    def obstacle_to_saving(self, cell: Cell) -> str | None:
        parameters = cell.model.traits.parameters.parameters.values()
        trained = {parameter.local_name for parameter in parameters if parameter.trains}
        frozen = {parameter.local_name for parameter in parameters if not parameter.trains}
        if trained & frozen and not cell.backend.options.get("hetereogenous_dist_checkpoint"):
            return "Megatron saves the optimizer state of all layers as one tensor, so none can be frozen"
        return None

    def reload_layouts(self, saved: Layout) -> list[Layout]:
        swapped = saved.but(tp=saved.pp, pp=saved.tp, vp=1, sp=saved.sp and saved.pp > 1)
        kept = Layout(dp=saved.dp if saved.zero else saved.ep, ep=saved.ep, zero=saved.zero)
        return [swapped, kept, kept.but(pp=2)]

    def reload_obstacle(self, saved: Layout, loaded: Layout) -> str | None:
        differing = [part for part in ("zero", "ep") if (part in saved.parts) != (part in loaded.parts)]
        return f"Megatron cannot move optimizer state into or out of {differing[0]}" if differing else None

    def training_bytes(self, cell: Cell) -> int:
        master = 4 if cell.dtype.num_bytes < 4 else 0  # an fp32 weight is its own master
        moments = 8 if makes_update(cell) else 0
        return 4 + master + moments

    def restores_optimizer(self, layout: Layout) -> bool:
        return True


class TransformerEngineSpec(MegatronSpec):
    needs_gpu = True
    _layer_spec = TRANSFORMER_ENGINE

    def fp8_obstacles(self, cell: Cell) -> Iterator[str]:
        return fp8_obstacles(cell)

    def file_options(self, cell: Cell, file: OptionsFile) -> FileOptions:
        reading = read_flags(cell, file)
        return reading.but(unapplied=without_paths(reading.unapplied, NEEDS_QUANTISING_LAYERS))

    def _attention_obstacles(self, cell: Cell) -> Iterator[str]:
        model_type = cell.model.traits.model_type
        if model_type in FAMILIES and FAMILIES[model_type].edits:
            yield Unjudged(f"the layers of {model_type} are built only from Megatron's local spec")
        if cell.input.needs_mask:
            yield Unjudged("matrix gives Transformer Engine's attention no packing or left padding")
        if cell.layout.cp > 1 and cell.dtype.num_bytes == 4:
            yield "Transformer Engine's cp needs flash or fused attention, and those take only bf16 and fp16"
        passes_in_a_ring = cell.backend.options.get("cp_comm_type") in (None, "p2p")
        if cell.layout.cp > 1 and passes_in_a_ring and any(cell.model.traits.windows):
            yield "Transformer Engine's cp takes a sliding window only with the option cp_comm_type: a2a"
