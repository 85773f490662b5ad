"""A script's gradient at its logits, from which the truth can run backward without knowing the loss."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from runners.observe.pieces import Kind
from runners.observe.recording import Recording


@dataclass(frozen=True)
class RecordedGradient:
    """The sum of two parts: that of weighted cross entropies, and one that is given as it is."""

    weights: Tensor  # [tokens]
    sizes: Tensor  # [tokens]: the norm of the gradient of each token's cross entropy
    rest: Tensor  # [tokens, vocabulary], or [tokens, 0] if there is none

    @classmethod
    def of(cls, recording: Recording, num_tokens: int) -> "RecordedGradient":
        def joined(kind: Kind, least_width: int) -> Tensor:
            pieces = [piece for _, piece in recording.pieces(kind)]
            whole = torch.zeros(num_tokens, pieces[0].tensor.shape[1] if pieces else least_width)
            for piece in pieces:
                whole[piece.tokens] = piece.tensor
            return whole

        weights, sizes = joined(Kind.TOKEN_WEIGHT, 2).double().T.contiguous()
        return cls(weights.clone(), sizes.clone(), joined(Kind.LOGIT_GRAD, 0))

    @classmethod
    def read(cls, folder: Path, phase: str) -> "RecordedGradient":
        return cls(**load_file(folder / f"{phase}.safetensors"))

    def write(self, folder: Path, phase: str) -> None:
        folder.mkdir(exist_ok=True)
        save_file(vars(self), folder / f"{phase}.safetensors")

    def times(self, factor: float) -> "RecordedGradient":
        return RecordedGradient(self.weights * factor, self.sizes, self.rest * factor)

    def product_with(self, logits: Tensor, tokens: Tensor) -> Tensor | float:
        """A number whose gradient at these logits is `rest`."""
        return (logits * self.rest[tokens].to(logits)).sum() if self.rest.numel() else 0.0
