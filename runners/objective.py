"""What a backend file's `objective` is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Fields that matrix adds to the script's own.
IS_TOKEN = "is_token"  # for each position of the padded row
OWN_LOG_PROBS = "own_log_probs"  # as TRL's fused head gave them


@dataclass(frozen=True)
class Scored:
    """One document. The tensors have an entry for each of its labelled tokens."""

    ids: tuple[int, ...]
    log_probs: "Tensor"
    initial_log_probs: "Tensor"  # under the weights from before training; they carry no gradient
    logsumexp: "Tensor"  # of the logits
    fields: Mapping[str, "Tensor"]  # its row of each of the batch's other tensors, in fp64 and with padding
    columns: "Tensor"  # where each labelled token lies in that row, counted from the end

    def at_labels(self, name: str) -> "Tensor":
        """A field's entry for each labelled token. It has one for the row, or ends where the row does."""
        values = self.fields[name]
        return values.reshape(()).expand_as(self.columns) if values.numel() == 1 else values[self.columns]
