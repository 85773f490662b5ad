"""The cells that the `deepspeed` and `megatron_deepspeed` backends can run."""

from collections.abc import Iterator
from typing import Any

from runners.backends.deepspeed.settings.config_file import read_config_file
from runners.backends.deepspeed.settings.idle import claims, idle_rules
from runners.backends.deepspeed.settings.recipe import declared_recipe
from runners.backends.hf.spec import has_eager_attention, kernel_rules, loader_dequantizes
from runners.backends.megatron import spec as megatron
from runners.backends.megatron.settings.recipe import declared_objective
from runners.backends.releases import Need
from runners.backends.rules.idle import idle_among, without_peers
from runners.backends.spec import BackendSpec, hugging_face_objective, undivided_heads
from runners.base.dotted import flattened
from runners.cell import Cell
from runners.errors import UsageError
from runners.layout import Layout
from runners.obstacles import Unjudged
from runners.options_file import FileOptions, OptionsFile
from runners.recipe import CannotFollow, Objective, Recipe

# The styles of transformers' plan that AutoTP shards as contiguous rows or columns.
_AUTOTP_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce", "embedding_rowwise"}
_TAKES_NO_BUILD = "DeepSpeed's pipeline builds its own stages, so it takes no `build`"


def _layer_options(cell: Cell) -> dict[str, Any]:
    # A section of the wrong type is refused where the layers are built.
    options = cell.backend.options.get("model")
    return options if isinstance(options, dict) else {}


class _DeepSpeedRuntime(BackendSpec):
    reports_layers = True
    clip_option = "gradient_clipping"

    def file_options(self, cell: Cell, file: OptionsFile) -> FileOptions:
        return read_config_file(cell, file)

    def idle_options(self, cell: Cell) -> dict[str, str]:
        values = dict(flattened(cell.backend.options))
        given = {path: value for path, value in claims(values).items() if value != "auto"}
        of_layers = {f"model.{name}": why for name, why in self._idle_in_layers(cell).items()}
        reducing = without_peers("communication_data_type gradient_predivide_factor prescale_*", cell.layout)
        return idle_among(given, [*idle_rules(cell, values, self._is_pipeline(cell)), reducing]) | of_layers

    def _idle_in_layers(self, cell: Cell) -> dict[str, str]:
        return idle_among(_layer_options(cell), kernel_rules(cell))

    def recipe(self, cell: Cell) -> Recipe:
        return declared_recipe(cell)

    def objective(self, cell: Cell) -> Objective:
        objective = self._objective_of_layers(cell, _layer_options(cell))
        if objective.balances and self._is_pipeline(cell) and cell.backend.balancing_loss != "none":
            raise CannotFollow(
                "a balancing loss through DeepSpeed's pipeline, which has no way to add one; "
                "`balancing_loss: none` in a backend file declares that it trains without"
            )
        return objective

    def _objective_of_layers(self, cell: Cell, options: dict[str, Any]) -> Objective:
        return hugging_face_objective(cell, options)

    def _is_pipeline(self, cell: Cell) -> bool:
        return cell.layout.pp > 1

    def reload_layouts(self, saved: Layout) -> list[Layout]:
        if saved.pp == 1:
            return []
        depths = [2 * saved.pp, 1] if 2 * saved.num_ranks <= 4 else [1]
        return [saved.but(pp=pp) for pp in depths]

    def reload_obstacle(self, saved: Layout, loaded: Layout) -> str | None:
        if saved.pp == 1:
            return None if saved == loaded else "DeepSpeed's engine loads only into the layout that saved"
        if (saved.tp, saved.cp) != (loaded.tp, loaded.cp) or loaded.zero > 1:
            return "DeepSpeed's pipeline reshards only across pp and dp"
        return None


class DeepSpeedSpec(_DeepSpeedRuntime):
    layout_parts = ("tp", "pp", "dp", "cp", "zero")
    takes_adapters = True
    takes_pictures = True
    keeps_adapters_in_fp32 = False  # the engine casts all that it is given

    def obstacles(self, cell: Cell) -> Iterator[str]:
        traits = cell.model.traits
        layout = cell.layout
        if traits.vision and layout.tp * layout.pp * layout.cp > 1:
            yield Unjudged("on deepspeed, matrix runs a vision tower only with dp and ZeRO")
        if layout.tp > 1 and layout.pp > 1:
            yield "DeepSpeed's AutoTP does not work inside its pipeline"
        if layout.cp > 1 and layout.tp * layout.pp > 1:
            yield "DeepSpeed's Ulysses does not combine with its AutoTP or pipeline"
        if layout.pp > 1 and layout.zero > 1:
            yield "DeepSpeed's pipeline takes no ZeRO stage above 1"
        if layout.tp > 1 and not traits.tp_styles:
            yield f"AutoTP has no plan for {traits.model_type}"
        if layout.tp > 1 and traits.num_kv_heads == 1:
            yield "AutoTP cannot split a single KV head"
        if layout.cp > 1:
            yield from undivided_heads(cell, "cp")
            if traits.model_type == "gpt2":
                yield "Ulysses reads num_key_value_heads, which the config of gpt2 does not have"
            if "kv_lora_rank" in traits.config.values:
                yield "Ulysses takes one head size for queries, keys and values, unlike a latent attention"
            if traits.recurrent_layers:
                yield "under Ulysses, a recurrent layer would see only its own rank's tokens"
            if traits.behaviour.loss_call in ("mean", "mean_of_shifted"):
                yield f"Ulysses needs shift_labels, which the loss of {traits.model_type} does not take"
        if layout.pp > 1 and not traits.behaviour.is_chain:
            yield f"a pipeline needs a plain chain of embedding, blocks and head, unlike {traits.model_type}"
        yield from map(Unjudged, self._what_matrix_lacks(cell))

    def dequantizes(self, cell: Cell) -> bool:
        return super().dequantizes(cell) or (loader_dequantizes(cell) and not self._is_pipeline(cell))

    def _what_matrix_lacks(self, cell: Cell) -> Iterator[str]:
        traits = cell.model.traits
        layout = cell.layout
        if (cell.model.adapter or cell.autocasts) and layout.tp * layout.pp * layout.cp > 1:
            yield "on deepspeed, matrix runs an adapter or autocast only with dp and zero"
        if cell.autocasts and cell.dtype.name == "fp16":
            yield "under autocast, DeepSpeed chooses its own loss scale for fp16; use bf16"
        if layout.tp > 1 and not set(traits.tp_styles) <= _AUTOTP_STYLES:
            yield f"matrix reads only AutoTP's plain rows and columns, and {traits.model_type} needs more"
        if layout.cp > 1 and not traits.has_sdpa:
            yield f"Ulysses runs on sdpa here, which cannot express the attention of {traits.model_type}"
        if layout.pp > 1 and cell.backend.build:
            yield _TAKES_NO_BUILD

    def needs(self, cell: Cell) -> list[Need]:
        return [Need("AutoTP from the engine's config", "deepspeed", "0.18.6")] if cell.layout.tp > 1 else []

    def restores_optimizer(self, layout: Layout) -> bool:
        return layout.pp == 1

    def holds_attention_scores(self, cell: Cell) -> bool:
        return has_eager_attention(cell)

    def copies_of_model(self, layout: Layout) -> int:
        # Under AutoTP every rank loads the whole model before it is split.
        return super().copies_of_model(layout) * layout.tp


class MegatronDeepSpeedSpec(_DeepSpeedRuntime):
    layout_parts = ("tp", "pp", "dp")
    oldest_releases = megatron.OLDEST_RELEASES

    def _objective_of_layers(self, cell: Cell, options: dict[str, Any]) -> Objective:
        objective = declared_objective(cell.but(backend=cell.backend.but(options=options)))
        if objective.loss_mean != "tokens":
            raise UsageError("calculate_per_token_loss has no effect in DeepSpeed's pipeline. Use loss_mean.")
        return objective

    def _is_pipeline(self, cell: Cell) -> bool:
        return True

    def _idle_in_layers(self, cell: Cell) -> dict[str, str]:
        return megatron.idle_layer_options(cell, _layer_options(cell))

    def needs(self, cell: Cell) -> list[Need]:
        return megatron.layer_needs(cell)

    def obstacles(self, cell: Cell) -> Iterator[str]:
        yield from megatron.layer_obstacles(cell)
        traits = cell.model.traits
        bias = "a router's bias" if traits.parameters.buffers else None
        if what := megatron.beyond_plain_layers(traits) or bias:
            yield Unjudged(f"megatron_deepspeed builds only Megatron's plain layers, without {what}")
        if cell.backend.build:
            yield Unjudged(_TAKES_NO_BUILD)
