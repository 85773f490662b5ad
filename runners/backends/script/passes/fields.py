"""Finds the other tensors of a microbatch, such as its advantages, which a loss may need."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from runners.backends.script.passes.watch import Pass
from runners.objective import IS_TOKEN, OWN_LOG_PROBS

# Their frames lie between a script's call of `backward` and our hook, or around the script.
_LIBRARIES = {"runners", "torch", "accelerate", "deepspeed", "runpy"}


def keep_fields(forward: Pass, candidates: Mapping[Any, Any]) -> None:
    """Keeps the tensors that have one number, or one or a few for each row, and need no gradient."""
    num_rows, length = forward.inputs.ids.shape
    added = {IS_TOKEN: forward.inputs.is_real}
    if forward.outputs.token_losses is not None:
        added[OWN_LOG_PROBS] = -forward.outputs.token_losses[:, :-1]
    for name, value in {**candidates, **added}.items():
        if not (isinstance(name, str) and _is_data(value)):
            continue
        rows = value.expand(num_rows) if value.ndim == 0 else value
        if len(rows) == num_rows and rows.ndim <= 2 and rows[0].numel() <= length + 1:
            for number, row in enumerate(rows.cpu().double().tolist()):
                forward.outputs.fields.setdefault(number, {})[name] = tuple(row) if rows.ndim == 2 else row


def _is_data(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_plain and not (value.requires_grad or value.is_meta or value.is_sparse or value.is_complex())


def variables_of_callers(ids: Tensor) -> dict[Any, Any]:
    """The variables of the code that is calling `backward`, and the entries of its dicts.

    Of two with one name, the nearer caller's is taken, but a dict that holds these `ids` goes before all.
    """
    found: dict[Any, Any] = {}
    of_batch: dict[Any, Any] = {}
    for variables in reversed(list(_scopes())):
        for held in (value for value in variables.values() if isinstance(value, Mapping)):
            # Another kind of mapping may load its values as they are asked for.
            entries = (
                held
                if isinstance(held, dict)
                else vars(held).get("data")
                if hasattr(held, "__dict__")
                else None
            )
            if isinstance(entries, dict):
                is_batch = any(_is_data(value) and _equals(value, ids) for value in entries.values())
                (of_batch if is_batch else found).update(entries)
        found |= variables
    return found | of_batch


def _equals(value: Tensor, ids: Tensor) -> bool:
    return value.shape == ids.shape and value.dtype == ids.dtype and value.cpu().equal(ids)


def _scopes() -> Iterator[dict[str, Any]]:
    frame = inspect.currentframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            yield dict(frame.f_locals)
        frame = frame.f_back
