"""Names what a checkpoint stores and the model does not use. Both sides ignore it, so no check can."""

from collections.abc import Iterator

from runners.models.checkpoint.source import Source

# Older releases of transformers saved these constants, which the model computes for itself.
_CONSTANTS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")
_NAMED = 3


def unused_tensor_notes(model_name: str, source: Source) -> Iterator[str]:
    if unused := sorted(key for key in source.unused if not key.endswith(_CONSTANTS)):
        more = f" and {len(unused) - _NAMED} more" if unused[_NAMED:] else ""
        names = ", ".join(unused[:_NAMED])
        yield f"{model_name} stores tensors that its config does not use, so none was tested: {names}{more}."
    for path in sorted(source.folder.glob("adapter_model.*")) if source.folder else ():
        yield f"{model_name} has an adapter, {path.name}, that the model does not use, so it was not tested."
