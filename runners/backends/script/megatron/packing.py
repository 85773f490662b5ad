"""Reads Megatron's `PackedSeqParams`."""

from typing import Any


def document_bounds(packed: Any) -> Any:
    """Where each document starts in the row, and where the last ends. A document includes its padding."""
    padded = getattr(packed, "cu_seqlens_q_padded", None)
    return getattr(packed, "cu_seqlens_q", None) if padded is None else padded
