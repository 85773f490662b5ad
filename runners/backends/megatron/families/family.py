"""The table that describes one model family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Values = Mapping[str, Any]  # a Hugging Face config's fields
Runs = Callable[[Values], list[tuple[int, int]]]  # the first row and the number of rows of each run


@dataclass(frozen=True)
class Family:
    # TransformerConfig field: the HF config field that it takes. Sizes, windows, RoPE, biases and
    # experts are not listed: they follow from the model's traits and parameters.
    fields: dict[str, str]
    # TransformerConfig fields that the family fixes.
    constants: dict[str, Any]
    # The HF config field that names the activation, unless `constants` has `activation_func`.
    activation: str
    # Megatron module, as its checkpoints name it: HF's modules, whose rows it stacks.
    outer: dict[str, tuple[str, ...]]
    block: dict[str, tuple[str, ...]]
    # HF config fields that need no mapping. Any other field that is off its default is a gap.
    harmless: frozenset[str] = field(default_factory=frozenset)
    transposed: bool = False  # the blocks' matrices are stored [in, out]
    alternates_gate_and_up: bool = False  # the experts are [in, out], with gate and up in alternate columns
    # Whole names of a block's tensors, Megatron's and HF's, where they are no module's weight or bias.
    tensors: dict[str, str] = field(default_factory=dict)
    # For those of `tensors` that are only some of HF's rows, which ones.
    rows: dict[str, Runs] = field(default_factory=dict)
    # TransformerConfig fields that are computed from the HF config.
    computed: Callable[[Values], dict[str, Any]] = lambda _values: {}
    # Arguments of the model's class that are computed from the HF config.
    model_arguments: Callable[[Values], dict[str, Any]] = lambda _values: {}
    # What Megatron cannot express of this HF config, though its fields are known.
    gaps: Callable[[Values], Iterable[str]] = lambda _values: ()
    # Where the layers differ from Megatron's plain ones: keys of `EDITS` in model/layers.py.
    edits: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()  # pip's names of the kernels that Megatron builds its layers from

    def but(self, **changes: Any) -> "Family":
        """A copy. Tables and sets are added to, and everything else is replaced."""
        mine = vars(self)
        added = {name: mine[name] | more for name, more in changes.items() if isinstance(more, dict | set)}
        return Family(**mine | changes | added)
