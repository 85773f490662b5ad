"""A fault that is planted inside LLaMA-Factory."""

from runners.base.imports import after_import


def leak_packed_documents():
    """Its collator masks a packed row as one document, though the positions restart."""

    @after_import("llamafactory.data.collator")
    def plant(collator):
        original = collator.prepare_4d_attention_mask
        collator.prepare_4d_attention_mask = lambda numbers, dtype: original(numbers.clamp(max=1), dtype)
