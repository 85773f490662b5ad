"""`python -m proofs.sensitivity [key=value ...]`: finds the smallest fault that each check catches."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas
import yaml

from matrix.cli import execute
from matrix.running.interrupts import exit_code_of
from runners.launch.launcher import Launcher
from runners.result import Status

SIZES = (0.0, *(float(f"{digit}e{power}") for power in range(-7, 1) for digit in (1, 2, 5)))
# The check, the function in planted/sized.py, and what that makes too large.
FAULTS = (
    ("layers", "mlp_output", "one MLP's output"),
    ("logits", "mlp_output", "one MLP's output"),
    ("logits", "logits", "all logits"),
    ("loss", "logits", "all logits"),
    ("decode", "logits", "all logits"),
    ("grads", "one_gradient", "one matrix's gradient"),
    ("grads", "all_gradients", "all gradients"),
    ("step", "one_update", "one matrix's update"),
    ("step", "learning_rate", "the learning rate"),
    ("step", "weight_decay", "the weight decay"),
    ("reload", "loaded_momentum", "Adam's first moment, as loaded"),
)


@dataclass
class Search:
    """For one fault in one dtype. Both bounds are indices of `SIZES`."""

    check: str
    fault: str
    what: str
    dtype: str
    missed: int = -1  # the largest size that passed on some seed
    caught: int = len(SIZES)  # the smallest above it that failed on this seed

    @property
    def is_open(self) -> bool:
        return self.caught - self.missed > 1

    def next_size(self, climbs: bool) -> int:
        return self.missed + 1 if climbs else (self.missed + self.caught) // 2

    @property
    def outcome(self) -> str:
        if self.caught == 0:
            return "ALARM with no fault"
        return (
            "none"
            if self.caught == len(SIZES)
            else f"{100 * SIZES[self.caught]:f}".rstrip("0").rstrip(".") + "%"
        )


def _write_backends(folder: Path) -> None:
    """One for each fault and size. Only Megatron's cells reload an optimizer."""
    (folder / "backend").mkdir()
    lines = ["from functools import partial", "from proofs.planted import sized"]
    for (check, fault, _), (number, size) in itertools.product(FAULTS, enumerate(SIZES)):
        name, engine = f"{fault}_{number}", "megatron" if check == "reload" else "hf"
        lines.append(f"{name} = partial(sized.{fault}, {size})")
        fields = {"extends": engine, "patches": {"after_build": [f"sized_faults.{name}"]}}
        (folder / "backend" / f"{name}.yaml").write_text(yaml.safe_dump(fields))
    (folder / "sized_faults.py").write_text("\n".join(lines))


def _narrow(
    searches: Sequence[Search], climbs: bool, folder: Path, settings: Sequence[str], launcher: Launcher
) -> None:
    """Tries one size of each. They share a check."""
    tried = {(f"{one.fault}_{one.next_size(climbs)}", one.dtype): one for one in searches}
    cells = [{"backend": backend, "dtype": dtype} for backend, dtype in tried]
    (folder / "sweep").mkdir(exist_ok=True)
    (folder / "sweep" / "sized.yaml").write_text(
        yaml.safe_dump({"include": cells, "checks": [searches[0].check]})
    )
    with contextlib.redirect_stdout(sys.stderr):
        outcome = execute(
            ["--config-dir", str(folder), "+sweep=sized", *settings, f"out={folder / 'out'}"], launcher
        )
    if not outcome or outcome.report.interrupted:
        raise KeyboardInterrupt
    for cell, result in outcome.report.rows():
        search = tried[cell.axes.backend, cell.axes.dtype]
        if result.status is Status.FAIL:
            search.caught = search.next_size(climbs)
        elif result.status is Status.PASS:
            search.missed = search.next_size(climbs)
        else:
            sys.exit(f"{cell.id} has no verdict: {result.reason}")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m proofs.sensitivity", description=__doc__.partition(": ")[2])
    parser.add_argument("--seeds", type=int, default=3, help="it must be caught on so many (default: 3)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--dtypes", nargs="+", default=["fp32", "bf16", "fp16"])
    parser.add_argument("--checks", nargs="+", default=list(dict.fromkeys(check for check, *_ in FAULTS)))
    options, overrides = parser.parse_known_args(arguments)
    searches = [
        Search(*fault, dtype) for fault in FAULTS if fault[0] in options.checks for dtype in options.dtypes
    ]
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch, Launcher() as launcher:
        _write_backends(Path(scratch))
        for number, check in itertools.product(range(options.seeds), options.checks):
            own = [search for search in searches if search.check == check]
            for search in own:
                search.caught = len(SIZES)
            settings = [f"seed={options.first_seed + number}", *overrides]
            # The first seed bisects. A later one starts from that size, which most often fails again.
            while waiting := [search for search in own if search.is_open]:
                _narrow(waiting, number > 0, Path(scratch), settings, launcher)
    rows = pandas.DataFrame((one.check, one.what, one.dtype, one.outcome) for one in searches)
    table = rows.pivot_table(3, [0, 1], 2, aggfunc="first", sort=False).rename_axis(["Check", "Too large"])
    print(table.reset_index().to_markdown(index=False))
    return int(any(search.caught == 0 for search in searches))


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
