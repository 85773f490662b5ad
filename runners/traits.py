"""A model described in plain values, so that planning needs no torch."""

from collections.abc import Mapping
from typing import Any

from runners.parameters import ParameterSet
from runners.records import Record


class Anatomy(Record):
    """Module names in the Hugging Face model in memory."""

    embedding: str
    blocks: str
    attention: str  # `attention`, `mlp` and `router` are relative to a block
    mlp: str
    router: str | None
    final_norm: str
    head: str

    def inside(self, layer: int, module: str | None) -> str:
        return f"{self.blocks}.{layer}.{module}"

    def layer_of(self, name: str) -> int | None:
        if not name.startswith(f"{self.blocks}."):
            return None
        return int(name.removeprefix(f"{self.blocks}.").split(".")[0])


class ConfigFields(Record):
    """The Hugging Face config, so that a backend's spec can tell whether it covers every setting."""

    values: dict[str, Any]  # with the defaults filled in
    changed: tuple[str, ...]  # the family's own fields that differ from their defaults, except dropouts
    aliases: dict[str, str]  # standard name: the field in which this family stores it


class Traits(Record):
    model_type: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_sizes: tuple[int, ...]
    vocab_size: int
    max_positions: int
    num_parameters: int
    tied: bool
    windows: tuple[int | None, ...]  # for each layer
    num_experts: int
    experts_per_token: int
    moe_layers: tuple[int, ...]
    anatomy: Anatomy
    tp_styles: tuple[str, ...]  # the styles in transformers' `base_model_tp_plan`, such as "colwise"
    has_ep_plan: bool
    has_sdpa: bool
    parameters: ParameterSet
    config: ConfigFields

    @property
    def tapped_modules(self) -> list[str]:
        """What `layers` compares, in the order of the forward pass."""
        names = self.anatomy
        blocks = [
            names.inside(layer, module)
            for layer in range(self.num_layers)
            for module in (names.attention, names.mlp)
        ]
        return [names.embedding, *blocks, names.final_norm]

    @property
    def balancing_coefficient(self) -> float:
        """That of the experts' balancing loss, if the config asks for one. Otherwise 0."""
        return self.balancing_coefficient_with({})

    def balancing_coefficient_with(self, changes: Mapping[str, Any]) -> float:
        values = {**self.config.values, **changes}
        is_asked = self.moe_layers and values.get("output_router_logits")
        return float(values.get("router_aux_loss_coef") or 0) if is_asked else 0.0

    @property
    def routers(self) -> list[str]:
        return [self.anatomy.inside(layer, self.anatomy.router) for layer in self.moe_layers]
