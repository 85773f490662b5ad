"""Turns Megatron-LM's schedule, in iterations or samples, into the scheduler's options, in steps."""

from runners.backends.megatron.flags.sheet import Entry, Sheet
from runners.backends.rules.file_options import SHORT_WARMUP, is_too_slow, shortened
from runners.cell import Cell
from runners.errors import UsageError

_LENGTHS = {"lr_warmup_steps": "lr_warmup", "lr_decay_steps": "lr_decay", "wsd_decay_steps": "lr_wsd_decay"}


def take_schedule(sheet: Sheet, cell: Cell) -> None:
    entries = sheet.entries
    for option, stem in _LENGTHS.items():
        for unit in ("iters", "samples"):
            # 0 is Megatron-LM's default, so it must not hide the length in the other unit.
            if (entry := entries.pop(f"{stem}_{unit}", None)) and entry.value != 0:
                entries[option] = entry if option in sheet.inline else _in_steps(sheet, entry, unit)
    fraction = entries.pop("lr_warmup_fraction", None)
    is_constant = sheet.value("lr_decay_style") == "constant"
    if not sheet.value("lr_decay_steps") and (fraction or not is_constant):
        _decay_over_whole_run(sheet)
    if fraction:
        entries["lr_warmup_steps"] = (
            fraction if "lr_warmup_steps" in sheet.inline else _share(sheet, fraction)
        )
    if "lr_decay_steps" in entries and not sheet.value("lr_decay_style"):
        entries["lr_decay_style"] = entries["lr_decay_steps"].giving("linear")  # Megatron-LM's default
    if not sheet.value("lr_decay_steps") and not is_constant:
        sheet.put_aside("lr_decay_style", "the file gives no length for the decay")
    warmup = None if "lr_warmup_steps" in sheet.inline else entries.get("lr_warmup_steps")
    if warmup and is_too_slow(warmup.value, sheet.value("lr", cell.recipe.lr)):
        entries["lr_warmup_steps"] = warmup.giving(SHORT_WARMUP)
        sheet.notes.append(shortened(cell, str(warmup)))
    _put_idle_aside(sheet)


def _in_steps(sheet: Sheet, entry: Entry, unit: str) -> Entry:
    if unit == "iters":
        return entry.giving(entry.count())
    if not (batch := sheet.unused.get("global_batch_size")):
        raise UsageError(f"{entry.flag} counts samples, so it needs --global-batch-size. Add that.")
    return entry.giving(max(1, round(entry.count() / batch.count())))


def _decay_over_whole_run(sheet: Sheet) -> None:
    for unit in ("iters", "samples"):
        if entry := sheet.unused.get(f"train_{unit}"):
            sheet.entries["lr_decay_steps"] = _in_steps(sheet, entry, unit)
            sheet.set_aside.pop(entry.flag, None)


def _share(sheet: Sheet, fraction: Entry) -> Entry:
    fraction.require_settled()
    if type(fraction.value) not in (int, float) or not 0 <= fraction.value < 1:
        raise UsageError(f"{fraction.flag} takes a number from 0 to below 1, not {fraction.value!r}.")
    if not isinstance(length := sheet.value("lr_decay_steps"), int):
        raise UsageError(f"{fraction.flag} needs --lr-decay-iters or --train-iters. Add one.")
    return fraction.giving(min(length - 1, round(fraction.value * length)))


def _put_idle_aside(sheet: Sheet) -> None:
    style = sheet.value("lr_decay_style", "constant")
    if not sheet.value("lr_warmup_steps"):
        sheet.put_aside("init_lr", "there is no warm-up")
    if style == "constant":
        for name in ("lr_decay_steps", "min_lr"):
            sheet.put_aside(name, "the rate does not decay")
    if style != "WSD":
        for name in ("wsd_decay_steps", "lr_wsd_decay_style"):
            sheet.put_aside(name, "the decay is not WSD")
    if sheet.value("weight_decay_incr_style", "constant") == "constant":
        for name in ("weight_decay_incr_style", "start_weight_decay", "end_weight_decay"):
            sheet.put_aside(name, "the weight decay is constant")
