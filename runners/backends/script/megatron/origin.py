"""Whether a script has loaded the weights of `{model}`, or drawn its own."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from transformers import modeling_utils

from runners.backends.script.hosting.host import Host
from runners.declared.commands import VIEW
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Piece

_NEAR = 0.1  # of a matrix's norm: more than any rounding, and far less than between two draws


class Origin:
    """It watches from the script's start, since that may read the weights before it imports Megatron."""

    def __init__(self, host: Host) -> None:
        self._host, self._job, self._has_opened = host, host.job, False
        plain, see = safetensors.safe_open, self._see_opening

        # A class, as the original is, since annotations name it.
        class safe_open:
            def __new__(cls, filename: Any, *rest: Any, **more: Any) -> Any:
                see(Path(os.path.abspath(filename)))
                return plain(filename, *rest, **more)

        for module in (safetensors, safetensors.torch, modeling_utils):
            module.safe_open = safe_open  # type: ignore[union-attr]

    def _see_opening(self, path: Path) -> None:
        folder = self._job.folder
        is_given = path.is_relative_to(folder) and not path.is_relative_to(folder / VIEW)
        if self._host.program_file and is_given and path.suffix == ".safetensors":
            self._has_opened = True

    def shows_load(self, weights: Iterable[Piece]) -> bool:
        has_asked = bool(self._host.survey.checkpoint) and not self._host.starts_from_scratch
        return has_asked or self._has_opened or self._has_match(weights)

    def _has_match(self, weights: Iterable[Piece]) -> bool:
        """It may load a converted copy. Only the blocks tell, since a seed alone can repeat an embedding."""
        described = self._job.cell.model.traits.parameters
        source = open_source(self._job.cell, self._job.weights)
        for piece in weights:
            if piece.name in described and described[piece.name].layer is not None and piece.tensor.ndim > 1:
                theirs = source.read(piece.name, piece.start, piece.tensor.shape).float()
                if (piece.tensor.cpu().float() - theirs).norm() < _NEAR * theirs.norm():
                    return True
        return False
