"""What the `hf` backend can run."""

from collections.abc import Iterator

from runners.backends.releases import Need
from runners.backends.rules.idle import Rule, idle_among
from runners.backends.spec import ALL_METHODS, BackendSpec, hugging_face_objective, undivided
from runners.cell import Cell
from runners.jobs.footprint import makes_update
from runners.layout import Layout
from runners.obstacles import Unjudged
from runners.recipe import Objective

_WITH_CONV1D = ("gpt2", "openai-gpt")


def loader_dequantizes(cell: Cell) -> bool:
    """A multimodal checkpoint's text tower may be found only by our reader, which dequantizes it."""
    return not (cell.model.tower_of or cell.model.traits.vision)


def has_eager_attention(cell: Cell) -> bool:
    usual = "sdpa" if cell.model.traits.has_sdpa else "eager"
    return cell.backend.options.get("attn_implementation", usual) == "eager"


def kernel_rules(cell: Cell) -> list[Rule]:
    """The rules for idle options of Hugging Face's layers that planning can apply."""
    return [
        ("experts_implementation", not cell.model.traits.moe_layers, "the model has no experts"),
        ("fp8_recipe", not cell.dtype.fp8_products, "the dtype is not fp8"),
    ]


class HfSpec(BackendSpec):
    layout_parts = ("tp", "dp", "ep", "zero")
    reports_layers = True
    methods = ALL_METHODS
    takes_adapters = True
    takes_pictures = True

    def obstacles(self, cell: Cell) -> Iterator[str]:
        traits = cell.model.traits
        layout = cell.layout
        if layout.zero in (1, 2):
            yield "hf has only zero3, which is FSDP2"
        if layout.tp > 1 and not traits.tp_styles:
            yield f"transformers has no tensor-parallel plan for {traits.model_type}"
        yield from undivided(traits.num_heads, "heads", "tp", layout)
        yield from undivided(traits.num_kv_heads, "KV heads", "tp", layout)
        if layout.ep > 1 and not traits.has_ep_plan:
            yield f"transformers has no expert-parallel plan for {traits.model_type}"
        if layout.ep > 1 and layout.ep % layout.tp:
            yield "transformers needs ep to be a multiple of tp"
        if (cell.model.adapter or cell.autocasts) and layout.tp * layout.ep > 1:
            yield Unjudged("on hf, matrix runs an adapter or autocast only with dp and zero3")

    def fp8_obstacles(self, cell: Cell) -> Iterator[str]:
        if cell.model.traits.model_type in _WITH_CONV1D:
            yield f"torchao converts only nn.Linear, and {cell.model.traits.model_type} has Conv1D"
        if cell.layout.tp > 1 or self.shards_everything(cell.layout):
            yield Unjudged("on hf, matrix runs fp8 only with dp; script_fp8 has zero3")
        if cell.model.adapter or cell.autocasts:
            yield Unjudged("on hf, matrix runs fp8 without an adapter or autocast")

    def more_packages(self, cell: Cell) -> tuple[str, ...]:
        converts = cell.dtype.fp8_products and not cell.backend.build
        return ("torchao",) if converts else ()

    def dequantizes(self, cell: Cell) -> bool:
        return super().dequantizes(cell) or loader_dequantizes(cell)

    def needs(self, cell: Cell) -> list[Need]:
        """The transformers releases that added what this layout needs from `DistributedConfig`.

        The newest comes first, so that the first unmet need names a release that meets all of them.
        """
        layout = cell.layout
        shards = self.shards_everything(layout)
        firsts = [
            ("tp with dp", "5.23", layout.tp > 1 and layout.dp > 1 and not shards),
            ("tp that does not divide the vocabulary", "5.21", cell.model.traits.vocab_size % layout.tp > 0),
            ("ep", "5.20", layout.ep > 1),
            ("tp with zero3", "5.18", layout.tp > 1 and shards),
            ("tp", "5.16", layout.tp > 1),
            ("zero3", "5.15", shards),
        ]
        return [
            Need(f"on hf, {what}", "transformers", release) for what, release, is_used in firsts if is_used
        ]

    def idle_options(self, cell: Cell) -> dict[str, str]:
        return idle_among(cell.backend.options, kernel_rules(cell))

    def objective(self, cell: Cell) -> Objective:
        return hugging_face_objective(cell, cell.backend.options)

    def reload_layouts(self, saved: Layout) -> list[Layout]:
        return [Layout(), Layout(tp=2), Layout(dp=2, ep=2), Layout(dp=2)]

    def training_bytes(self, cell: Cell) -> int:
        return 16 if makes_update(cell) else 8

    def holds_attention_scores(self, cell: Cell) -> bool:
        return has_eager_attention(cell)

    def shards_everything(self, layout: Layout) -> bool:
        # transformers runs its expert parallelism under FSDP2.
        return layout.zero == 3 or layout.ep > 1
