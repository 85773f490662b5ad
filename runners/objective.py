"""What a backend file's `objective` is given."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Scored:
    """One document. The tensors have an entry for each of its labelled tokens."""

    ids: tuple[int, ...]
    log_probs: "Tensor"
    initial_log_probs: "Tensor"  # under the weights from before training; they carry no gradient
