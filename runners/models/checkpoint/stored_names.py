"""How transformers renames and reshapes a family's tensors between the checkpoint and the memory."""

from collections.abc import Callable

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming


def stored_name_finder(model: PreTrainedModel) -> Callable[[str], str]:
    """A function from a tensor's name in memory to the name that the family's checkpoints give it."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    backwards = [step.reverse_transform() for step in reversed(conversions) if type(step) is WeightRenaming]

    def stored_name(name: str) -> str:
        for renaming in backwards:
            name, _ = renaming.rename_source_key(name)
        return name

    return stored_name


def stores_readable_tensors(model: PreTrainedModel) -> bool:
    """Whether the family's checkpoints differ from the memory only in names and in unstacked experts."""
    return all(
        type(step).__name__ in ("WeightRenaming", "PrefixChange")
        or all(".*." in pattern and "experts" in pattern for pattern in step.source_patterns)
        for step in get_model_conversion_mapping(model, add_legacy=False)
    )
