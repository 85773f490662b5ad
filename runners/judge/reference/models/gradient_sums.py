"""The sums of a reference's gradients over its passes. They are on the host, and on disk beyond a budget."""

import torch
from torch import Tensor

from runners.models.checkpoint.source import Source
from runners.observe import spill


class GradientSums:
    def __init__(self, wide: torch.dtype = torch.float64, loss_scale: float = 1.0) -> None:
        self._wide, self._loss_scale = wide, loss_scale
        self._sums: dict[str, Tensor] = {}

    def add(self, name: str, gradient: Tensor, is_wide: bool = True) -> None:
        """Unless `is_wide`, the sum has the gradient's own dtype."""
        if name not in self._sums:
            self._sums[name] = spill.keep(gradient, self._wide if is_wide else None)
            return
        for rows in spill.parts(gradient.shape):
            self._sums[name][rows].add_(gradient[rows].cpu())

    def take(self, source: Source) -> dict[str, Tensor]:
        """Each trained parameter's, in the wide dtype and with the loss scale divided out."""
        gradients = {}
        for name in source.trained:
            total = self._sums.pop(name, None)
            if total is None:
                total = spill.zeros(source.shapes[name], self._wide)
            total = total if total.dtype == self._wide else spill.keep(total, self._wide)
            gradients[name] = total if self._loss_scale == 1 else total.mul_(1 / self._loss_scale)
        return gradients
