"""A model described in plain values, so that planning needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from runners.base.records import Record
from runners.parameters import ParameterSet, Role

# How a model gives its loss. `sum` is transformers' way, with `shift_labels` and `num_items_in_batch`. The
# others are a mean over the call's labels, which the model shifts itself or takes as shifted.
LossCall = Literal["sum", "mean", "mean_of_shifted"]
OWN = "own"  # the model that a script builds from a class of its own


class Anatomy(Record):
    """The names of a Hugging Face model's main modules, as `get_submodule` takes them."""

    embedding: str
    blocks: str
    router: str | None  # relative to a block
    final_norm: str | None
    head: str
    # For each block, the parts that mix tokens and then its MLPs. "" is the whole block.
    parts: tuple[dict[str, Role], ...] = ()

    @property
    def stack(self) -> str:
        """The module that holds the list of blocks, and runs them."""
        return self.blocks.rpartition(".")[0]

    def inside(self, layer: int, module: str | None) -> str:
        return f"{self.blocks}.{layer}.{module}" if module else f"{self.blocks}.{layer}"

    def local_name(self, name: str) -> str:
        """The name within its block, which is the same in every layer."""
        layer = self.layer_of(name)
        return name if layer is None else name.removeprefix(self.inside(layer, "")).lstrip(".")

    def layer_of(self, name: str) -> int | None:
        number = name.removeprefix(f"{self.blocks}.").split(".")[0]
        return int(number) if name.startswith(f"{self.blocks}.") and number.isdigit() else None


class Vision(Record):
    """A model's vision tower and its projector."""

    owner: str  # the module that is given the pictures and the ids, and runs both towers
    blocks: str
    tapped_modules: tuple[str, ...]  # in the order of the forward pass
    token: int  # the id of each position that a picture fills
    frame: tuple[int, int]  # those before and after a picture


class ConfigFields(Record):
    """The Hugging Face config, so that a backend's spec can tell whether it covers every setting."""

    values: dict[str, Any]  # with the defaults filled in
    changed: tuple[str, ...]  # the family's own fields that differ from their defaults, except dropouts
    aliases: dict[str, str]  # standard name: the field in which this family stores it

    def get(self, name: str) -> int | None:
        """A size by its standard name. Of sizes that differ by layer, the largest."""
        value = self.values.get(self.aliases.get(name, name))
        if isinstance(value, list):
            value = max(value, default=None)
        return value if isinstance(value, int) else None


class Behaviour(Record):
    """What a trial run of the model, or of its miniature, showed."""

    is_chain: bool = True  # each block reads only the one before it, so a pipeline can cut between them
    block_outputs: int | None = None  # the length of the tuple that a block returns, if it returns one
    taps_first_block: bool = True  # the first block's input has a row for each token
    untappable: tuple[str, ...] = ()  # parts that never run, or whose output has no row for each token
    shows_routing: bool = True  # the reference can follow another run's choice of experts
    rounds_activations: bool = False  # to a coarse grid, as fake quantisation does
    has_idle_parameters: bool = False  # some get no gradient
    loss_call: LossCall | None = "sum"  # None: it gives no loss


class Traits(Record):
    """All that planning and the backends know of a model: its sizes, modules, parameters and config."""

    model_type: str
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_sizes: tuple[int, ...]  # the dense MLP's width, then the experts' where that differs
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
    groups_per_token: int = 0  # the groups that a token's experts may lie in; 0 if experts have no groups
    recurrent_layers: tuple[int, ...] = ()  # those with a state or a convolution along the tokens
    prediction_layers: tuple[int, ...] = ()  # blocks like the last and after it, which predict further tokens
    scores: bool = False  # its head gives rewards or classes, and `vocab_size` is their number
    rotary_size: int = 0  # how much of a head RoPE turns
    vision: Vision | None = None  # the other traits are then those of the text model inside
    behaviour: Behaviour = Behaviour()

    @classmethod
    def blank(cls, model_type: str) -> "Traits":
        """Stands in for a model that could not be described. None of its cells run."""
        zeros: dict[str, Any] = {
            name: field.annotation()
            for name, field in cls.model_fields.items()
            if field.annotation in (int, bool)
        }
        return cls(
            model_type=model_type,
            **zeros,
            mlp_sizes=(),
            windows=(),
            moe_layers=(),
            tp_styles=(),
            anatomy=Anatomy(embedding="", blocks="", router=None, final_norm=None, head=""),
            parameters=ParameterSet(parameters={}, buffers={}, base_prefix=""),
            config=ConfigFields(values={}, changed=(), aliases={}),
        )

    @property
    def tapped_modules(self) -> list[str]:
        """The modules whose outputs `layers` compares, in the order of the forward pass."""
        anatomy = self.anatomy
        outputs = [anatomy.inside(layer, part) for layer, block in enumerate(anatomy.parts) for part in block]
        if anatomy.final_norm:
            outputs.append(anatomy.final_norm)
        tappable = [name for name in outputs if anatomy.local_name(name) not in self.behaviour.untappable]
        return [anatomy.embedding, *tappable]

    @property
    def balancing_coefficient(self) -> float:
        """The coefficient of the experts' load-balancing loss, or 0 if the config asks for none."""
        return self.balancing_coefficient_with({})

    def balancing_coefficient_with(self, changes: Mapping[str, Any]) -> float:
        values = {**self.config.values, **changes}
        is_asked = self.moe_layers and values.get("output_router_logits")
        return float(values.get("router_aux_loss_coef") or 0) if is_asked else 0.0

    @property
    def routers(self) -> list[str]:
        """The routers whose choice of experts the reference follows."""
        if not (self.anatomy.router and self.num_experts and self.behaviour.shows_routing):
            return []
        in_head = self.prediction_layers if self.num_layers - 1 in self.moe_layers else ()
        return [self.anatomy.inside(layer, self.anatomy.router) for layer in (*self.moe_layers, *in_head)]
