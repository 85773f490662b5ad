"""What becomes of each well-known setting of a trainer, when a command is fitted to a cell."""

import math
import re
from collections.abc import Mapping
from typing import Any

from runners.backends.script.hosting.host import Host
from runners.jobs.survey import KEPT_SIZE

_ROWS = r"per_device_train_batch_size|(train_|local_)?micro_batch_size(_per_gpu)?|(local_)?batch_size"
_MICROBATCHES = r"grad(ient)?_accum(ulation)?(_steps)?|accumulate_grad_batches"
_ALL_ROWS = r"(global|train|total)_batch_size"
_LENGTH = r"(model_)?max_(seq_)?len(gth)?|cutoff_len|seq(uence)?_len(gth)?|block_size|context_length"
_SIZE = "_(size|degree)"
# Each pattern of a setting's name, with the field of `AskedRanks` that it gives.
_SPLITS = {
    rf"tensor(_model)?_parallel{_SIZE}|(auto)?tp({_SIZE})?": "tp",
    rf"pipeline(_model)?_parallel{_SIZE}|pp({_SIZE})?": "pp",
    rf"(context|(ulysses_)?sequence)_parallel{_SIZE}|cp({_SIZE})?|sp_size": "cp",
    rf"expert(_model)?_parallel{_SIZE}|ep({_SIZE})?": "ep",
    rf"(data_parallel|dp)_replicate{_SIZE}": "replicas",
}
_SHARDS = rf"(data_parallel|dp)(_shard)?{_SIZE}|dp|fsdp_size"
_RANKS = "devices|world_size|n_gpus_per_node"
_NODES = "nnodes|num_nodes"
_CAPS = {
    "num_generations": 2,
    "max_(completion_length|new_tokens)": 32,
    "(dataloader_|preprocessing_)?num_workers|dataset_(num_proc|processes)": 1,
}
_HALF_SWITCH = "(pure_)?(bf16|fp16|bfloat16|float16|tf32)(_enabled|_full_eval)?"
_DTYPE = r"\w*(dtype|precision)\w*"
_IN_FP32 = {
    **dict.fromkeys(("bfloat16", "float16", "half"), "float32"),
    **dict.fromkeys(("bf16", "fp16"), "fp32"),
    **dict.fromkeys(("bf16-mixed", "bf16-true", "16-mixed", "16-true"), "32-true"),
}


def is_half_switch(name: str) -> bool:
    return bool(re.fullmatch(_HALF_SWITCH, name))


class Rules:
    def __init__(self, host: Host) -> None:
        self._host = host

    def fitted(self, name: str, value: Any, beside: Mapping[str, Any]) -> Any:
        """`name` has `_` between its words. `beside` holds the settings of its section, by such names."""
        if not self._host.fit:
            return value
        if type(value) is int and value > 0:
            return self._size(name, value, beside)
        return _in_fp32(name, value) if self._host.asks_for_fp32 else value

    def _size(self, name: str, value: int, beside: Mapping[str, Any]) -> int:
        host, fit = self._host, self._host.fit
        assert fit
        largest_split = min(KEPT_SIZE, host.num_ranks)
        if part := next((part for pattern, part in _SPLITS.items() if re.fullmatch(pattern, name)), None):
            host.see_asked(**{part: value})
            return min(value, largest_split)
        if re.fullmatch(_RANKS, name):
            host.see_asked(per_node=value)
            return host.num_ranks
        if re.fullmatch(_NODES, name):
            host.see_asked(nodes=value)
            return 1
        has_micro = any("micro_batch_size" in other for other in beside)
        if re.fullmatch(_ALL_ROWS, name) or (name == "batch_size" and has_micro):
            length = _first_size(_LENGTH, beside)
            if name == "total_batch_size" and length and value % length == 0:  # it counts tokens
                return self._all_rows(value // length, beside) * min(length, fit.length or length)
            return self._all_rows(value, beside)
        if re.fullmatch(_MICROBATCHES, name) and value > fit.microbatches:
            host.record(has_fewer_microbatches=True)
        caps = {_ROWS: fit.rows, _MICROBATCHES: fit.microbatches, _LENGTH: fit.length, _SHARDS: largest_split}
        limits = (cap for pattern, cap in (caps | _CAPS).items() if cap and re.fullmatch(pattern, name))
        return min(value, next(limits, value))

    def _all_rows(self, value: int, beside: Mapping[str, Any]) -> int:
        """A step's rows on all ranks. DeepSpeed insists that they are the product of the other sizes."""
        fit, dp = self._host.fit, self._host.job.cell.layout.dp
        assert fit
        rows, microbatches = (_first_size(pattern, beside) for pattern in (_ROWS, _MICROBATCHES))
        most = math.prod((min(rows or fit.rows, fit.rows), min(microbatches or value, fit.microbatches), dp))
        if rows and not microbatches and value > most:
            self._host.record(has_fewer_microbatches=True)
        return most if rows and microbatches else min(value, most)


def _first_size(pattern: str, settings: Mapping[str, Any]) -> int | None:
    sizes = (
        value for name, value in settings.items() if name != "batch_size" and re.fullmatch(pattern, name)
    )
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _in_fp32(name: str, value: Any) -> Any:
    if is_half_switch(name) and (value is True or value == "auto"):
        return False
    if isinstance(value, str) and re.fullmatch(_DTYPE, name) and value in _IN_FP32:
        return "no" if name == "mixed_precision" else _IN_FP32[value]
    return value
