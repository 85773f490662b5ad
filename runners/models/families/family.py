"""The table that describes one model family."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    # TransformerConfig field: the HF config field that it takes. Sizes, windows, RoPE, biases and
    # experts are not listed: they follow from the model's traits and parameters.
    fields: dict[str, str]
    # TransformerConfig fields that the family fixes.
    constants: dict[str, Any]
    # The HF config field that names the activation.
    activation: str
    # Megatron module, as its checkpoints name it: HF's modules, whose rows it stacks.
    outer: dict[str, tuple[str, ...]]
    block: dict[str, tuple[str, ...]]
    # HF config fields that need no mapping. Any other field that is off its default is a gap.
    harmless: frozenset[str] = field(default_factory=frozenset)
    transposed: bool = False  # the blocks' matrices are stored [in, out]
