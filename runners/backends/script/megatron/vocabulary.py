"""Reads a GPTModel's logits, which tp splits, and whose vocabulary is padded so that it can be split."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from runners.backends.script.passes.watch import Pass
from runners.observe.pieces import Kind


class Vocabulary:
    """Megatron's own loss trains the padding like any token, which makes the truth's vocabulary larger too.

    A script that masks the padding trains the cell's model as it is. Only the gradient tells which it does.
    A script may also choose a smaller vocabulary, which the truth then takes in the same way.
    """

    def __init__(self, size: int, padded_size: int) -> None:
        self._size, self.padded_size = size, padded_size
        self.trains_padding: bool | None = None if padded_size > size else padded_size < size
        self._undecided: list[tuple[Pass, Tensor]] = []  # passes with their logits

    def logits(self, current: Pass, own: Tensor) -> Tensor:
        whole = self._gathered(own)
        if self.trains_padding is None:
            self._undecided.append((current, whole))
        return self._trained_columns(whole)

    def gradient(self, own: Tensor) -> Tensor:
        whole = self._gathered(own)
        if self.trains_padding is None and whole.any():
            self.trains_padding = bool(whole[..., self._size :].any())
            while self._undecided:
                earlier, logits = self._undecided.pop()
                if self.trains_padding:
                    self._add_padding(earlier, logits)
        return self._trained_columns(whole)

    def _trained_columns(self, values: Tensor) -> Tensor:
        return values if self.trains_padding else values[..., : self._size]

    def _add_padding(self, earlier: Pass, logits: Tensor) -> None:
        sink, outputs = earlier.sink, earlier.outputs
        sink.pieces = [(kind, piece) for kind, piece in sink.pieces if kind is not Kind.LOGITS]
        sink.by_token(Kind.LOGITS, "", logits, earlier.inputs.tokens)
        outputs.logits = logits.cpu().float().contiguous()
        if outputs.logit_gradient is not None:
            outputs.logit_gradient = F.pad(outputs.logit_gradient, (0, self.padded_size - self._size))

    def _gathered(self, own: Tensor) -> Tensor:
        """[rows, length, columns] from [length, rows, this rank's]. All tp ranks are at this same point."""
        own = own.detach().contiguous()
        parts = [own]
        if own.shape[-1] < self.padded_size:
            group = parallel_state.get_tensor_model_parallel_group()
            parts = [torch.empty_like(own) for _ in range(group.size())]
            dist.all_gather(parts, own, group)
        return torch.cat(parts, -1).transpose(0, 1)
