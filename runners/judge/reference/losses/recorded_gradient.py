"""The gradient that a script's loss gave its model. From it the truth runs backward, and needs no loss."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from runners.observe.pieces import Kind
from runners.observe.recording import Recording

_DIRECT = "direct."


@dataclass(frozen=True)
class RecordedGradient:
    """A sum of parts. One that is absent has the width 0."""

    weights: Tensor  # [tokens]: the factors of the cross entropies
    sizes: Tensor  # [tokens]: the norm of the gradient of each token's cross entropy
    rest: Tensor  # [tokens, vocabulary]: at the logits, in place of those factors
    hidden: Tensor  # [tokens, width]: at the last hidden states, past the logits
    imbalance: Tensor  # [tokens]: the factor of the balancing loss of each token's microbatch
    direct: dict[str, Tensor]  # at a weight, past the model

    @classmethod
    def of(cls, recording: Recording, num_tokens: int) -> "RecordedGradient":
        def joined(kind: Kind, least_width: int) -> Tensor:
            pieces = [piece for _, piece in recording.pieces(kind)]
            whole = torch.zeros(num_tokens, pieces[0].tensor.shape[1] if pieces else least_width)
            for piece in pieces:
                # Under cp a rank has zeros at the positions of the others.
                whole[piece.tokens] = piece.tensor.where(piece.tensor != 0, whole[piece.tokens])
            return whole

        weights, sizes = joined(Kind.TOKEN_WEIGHT, 2).double().T.contiguous()
        direct = {
            name: torch.stack([piece.tensor for _, piece in recording.pieces(Kind.DIRECT_GRAD, name)]).sum(0)
            for name in recording.names(Kind.DIRECT_GRAD)
        }
        return cls(
            weights=weights.clone(),
            sizes=sizes.clone(),
            rest=joined(Kind.LOGIT_GRAD, 0),
            hidden=joined(Kind.HIDDEN_GRAD, 0),
            imbalance=joined(Kind.IMBALANCE_GRAD, 1)[:, 0].double(),
            direct=direct,
        )

    @classmethod
    def read(cls, folder: Path, phase: str) -> "RecordedGradient":
        tensors = load_file(folder / f"{phase}.safetensors")
        keys = [key for key in tensors if key.startswith(_DIRECT)]
        direct = {key.removeprefix(_DIRECT): tensors.pop(key) for key in keys}
        return cls(**tensors, direct=direct)

    def write(self, folder: Path, phase: str) -> None:
        folder.mkdir(exist_ok=True)
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        tensors |= {_DIRECT + name: gradient for name, gradient in self.direct.items()}
        save_file(tensors, folder / f"{phase}.safetensors")

    @property
    def goes_past_logits(self) -> bool:
        return bool(self.hidden.numel() or self.imbalance.any())

    def times(self, factor: float) -> "RecordedGradient":
        return RecordedGradient(
            weights=self.weights * factor,
            sizes=self.sizes,
            rest=self.rest * factor,
            hidden=self.hidden * factor,
            imbalance=self.imbalance * factor,
            direct={name: gradient * factor for name, gradient in self.direct.items()},
        )

    def product_with(self, logits: Tensor, hidden_states: Tensor, tokens: Tensor) -> Tensor | float:
        """A number whose gradient is `rest` at these logits, and `hidden` at these hidden states."""
        total: Tensor | float = 0.0
        for values, gradient in (logits, self.rest), (hidden_states, self.hidden):
            if gradient.numel():
                wide = values.flatten(0, 1).to(torch.promote_types(values.dtype, torch.float32))
                total = total + (wide * gradient[tokens].to(wide)).sum()
        return total
