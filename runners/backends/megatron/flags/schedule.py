"""Turns Megatron-LM's schedule, in iterations or samples, into the scheduler's options, in steps."""

from runners.backends.megatron.flags.parsed import Flag, ParsedFlags
from runners.backends.rules.file_options import SHORT_WARMUP, is_too_slow, short_warmup_note
from runners.cell import Cell
from runners.errors import UsageError

_LENGTHS = {"lr_warmup_steps": "lr_warmup", "lr_decay_steps": "lr_decay", "wsd_decay_steps": "lr_wsd_decay"}


def take_schedule(flags: ParsedFlags, cell: Cell) -> None:
    entries = flags.entries
    for option, stem in _LENGTHS.items():
        for unit in ("iters", "samples"):
            # 0 is Megatron-LM's default, so it must not hide the length in the other unit.
            if (entry := entries.pop(f"{stem}_{unit}", None)) and entry.value != 0:
                entries[option] = entry if option in flags.inline else _in_steps(flags, entry, unit)
    fraction = entries.pop("lr_warmup_fraction", None)
    is_constant = flags.value("lr_decay_style") == "constant"
    if not flags.value("lr_decay_steps") and (fraction or not is_constant):
        for unit in ("iters", "samples"):  # the decay then takes the whole run
            if entry := flags.unused.get(f"train_{unit}"):
                entries["lr_decay_steps"] = _in_steps(flags, entry, unit)
                flags.set_aside.pop(entry.name, None)
    if fraction:
        entries["lr_warmup_steps"] = (
            fraction if "lr_warmup_steps" in flags.inline else _share(flags, fraction)
        )
    if "lr_decay_steps" in entries and not flags.value("lr_decay_style"):
        entries["lr_decay_style"] = entries["lr_decay_steps"].with_value("linear")  # Megatron-LM's default
    if not flags.value("lr_decay_steps") and not is_constant:
        flags.put_aside("lr_decay_style", reason="the file gives no length for the decay")
    warmup = None if "lr_warmup_steps" in flags.inline else entries.get("lr_warmup_steps")
    if warmup and is_too_slow(warmup.value, flags.value("lr", cell.recipe.lr)):
        entries["lr_warmup_steps"] = warmup.with_value(SHORT_WARMUP)
        flags.notes.append(short_warmup_note(cell, str(warmup)))
    _put_idle_aside(flags)


def _in_steps(flags: ParsedFlags, entry: Flag, unit: str) -> Flag:
    if unit == "iters":
        return entry.with_value(entry.count())
    if not (batch := flags.unused.get("global_batch_size")):
        raise UsageError(f"{entry.name} counts samples, so it needs --global-batch-size. Add that.")
    return entry.with_value(max(1, round(entry.count() / batch.count())))


def _share(flags: ParsedFlags, fraction: Flag) -> Flag:
    if type(fraction.settled_value()) not in (int, float) or not 0 <= fraction.value < 1:
        raise UsageError(f"{fraction.name} takes a number from 0 to below 1, not {fraction.value!r}.")
    if not isinstance(length := flags.value("lr_decay_steps"), int):
        raise UsageError(f"{fraction.name} needs --lr-decay-iters or --train-iters. Add one.")
    return fraction.with_value(min(length - 1, round(fraction.value * length)))


def _put_idle_aside(flags: ParsedFlags) -> None:
    style = flags.value("lr_decay_style", "constant")
    if not flags.value("lr_warmup_steps"):
        flags.put_aside("init_lr", reason="there is no warm-up")
    if style == "constant":
        flags.put_aside("lr_decay_steps", "min_lr", reason="the rate does not decay")
    if style != "WSD":
        flags.put_aside("wsd_decay_steps", "lr_wsd_decay_style", reason="the decay is not WSD")
    if flags.value("weight_decay_incr_style", "constant") == "constant":
        names = "weight_decay_incr_style", "start_weight_decay", "end_weight_decay"
        flags.put_aside(*names, reason="the weight decay is constant")
