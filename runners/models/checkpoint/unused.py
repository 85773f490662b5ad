"""Names what a checkpoint stores and the model does not use. Both sides ignore it, so no check can."""

from collections.abc import Iterator

from runners.errors import first_few
from runners.models.checkpoint.source import Source
from runners.notes import Note, not_tested

# Older releases of transformers saved these constants, which the model computes for itself.
_CONSTANTS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")


def unused_tensor_notes(name: str, source: Source) -> Iterator[Note]:
    if unused := sorted(key for key in source.unused if not key.endswith(_CONSTANTS)):
        keys = first_few(unused, 3)
        yield not_tested(f"{name} stores tensors that its config does not use, so none was tested: {keys}.")
    if source.folder:
        for path in sorted(source.folder.glob("adapter_model.*")):
            yield not_tested(
                f"{name} has an adapter, {path.name}, that the model does not use, so it was not tested."
            )
