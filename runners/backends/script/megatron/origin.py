"""Whether a script has loaded the weights of `{model}`, or drawn its own."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from transformers import modeling_utils

from runners.backends.script.wrapping import around
from runners.declared.commands import VIEW
from runners.jobs.specs import ScriptJob
from runners.models.checkpoint.source import open_source
from runners.observe.pieces import Piece

_NEAR = 0.1  # of a matrix's norm: more than any rounding, and far less than between two draws


class Origin:
    def __init__(self, job: ScriptJob) -> None:
        self._job, self._has_opened = job, False

        @around("safe_open", safetensors, safetensors.torch, modeling_utils)
        def see_opening(original: Callable[..., Any], filename: Any, *rest: Any, **more: Any) -> Any:
            path = Path(os.path.abspath(filename))
            is_given = path.is_relative_to(job.folder) and not path.is_relative_to(job.folder / VIEW)
            self._has_opened |= is_given and path.suffix == ".safetensors"
            return original(filename, *rest, **more)

    def shows_load(self, weights: Iterable[Piece]) -> bool:
        return self._has_opened or self._has_match(weights)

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
