"""What every spec's reading of options and of an `options_file` shares. Imports no torch."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from runners.base.records import Record
from runners.base.schema import validate
from runners.cell import Cell
from runners.errors import UsageError
from runners.options_file import OptionsFile

NO_BEARING = "no bearing on the numbers"
FROM_INPUT = "the cell's input sets the batch"
SHORT_WARMUP = 2
# At a lower rate, an update is hardly larger than the rounding of an fp32 weight near 1.
_LEAST_RATE = 1e-5
_Record = TypeVar("_Record", bound=Record)


def read_options(record: type[_Record], options: Mapping[str, Any]) -> _Record:
    """The record, validated from those of the options that are its fields."""
    given = {name: value for name, value in options.items() if name in record.model_fields}
    return validate(record, given, "options")


def require_no_flags(file: OptionsFile, wanted: str) -> None:
    if flag := next((key for key in file.content if key.startswith("--")), None):
        raise UsageError(
            f"this backend takes {wanted}, not flags such as {flag}. For those, extend megatron."
        )


def layout_refusal(cell: Cell, claims: Mapping[str, tuple[str, Any]]) -> str | None:
    """How a file contradicts the layout. `claims` maps each part that it sets to its entry and the size."""
    differing = [entry for part, (entry, size) in claims.items() if size != getattr(cell.layout, part)]
    if not differing:
        return None
    wanted = cell.layout.but(**{part: size for part, (_, size) in claims.items()})
    least_dp = 2 if wanted.zero and wanted.cp == 1 else 1
    wanted = wanted.but(
        dp=math.lcm(max(wanted.dp, least_dp), wanted.ep),
        vp=wanted.vp if wanted.pp > 1 else 1,
        sp=wanted.sp and wanted.tp > 1,
    )
    return _contradiction(", ".join(differing), "layout", cell.layout.name, wanted.name)


def dtype_refusal(cell: Cell, switches: Mapping[str, tuple[str, Any]]) -> str | None:
    """How a file contradicts the dtype. `switches` maps `bf16` and `fp16` to its entry and on or off."""
    chosen = {"bfloat16": "bf16", "float16": "fp16"}.get(cell.dtype.torch_name)
    on = [name for name, (_, is_on) in switches.items() if is_on]
    if len(on) > 1:
        raise UsageError("it switches on both bf16 and fp16. Keep one.")
    for name in (*on, *switches):
        if bool(switches[name][1]) != (name == chosen):
            return _contradiction(switches[name][0], "dtype", cell.dtype.name, on[0] if on else "fp32")
    return None


def _contradiction(entries: str, setting: str, chosen: str, wanted: str) -> str:
    return f"{entries} contradicts {setting}={chosen}. Run with {setting}={wanted}."


def is_too_slow(warmup: Any, peak: Any) -> bool:
    """Whether a linear warm-up of this length keeps a cell's few steps at rates that cannot be judged."""
    are_numbers = {type(warmup), type(peak)} <= {int, float}
    return bool(are_numbers and warmup > SHORT_WARMUP and peak / warmup < _LEAST_RATE)


def short_warmup_note(cell: Cell, entry: str) -> str:
    return (
        f"{cell.backend.name} warms up for {SHORT_WARMUP} steps in place of {entry}, "
        "whose first rates are too low to judge."
    )


def whole_number(entry: str, value: Any, least: int = 1) -> int:
    if type(value) not in (int, float) or value % 1 or value < least:
        raise UsageError(f"{entry} takes a whole number from {least}, not {value!r}.")
    return int(value)
