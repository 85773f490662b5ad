"""`python -m benchmarks [NAME ...]`: prints each figure beside its target."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import check, data, large, scale, speed
from runners.launch.machine.devices import survey_machine

BENCHMARKS = {
    "first": speed.first_sweep,
    "wide": speed.wide_sweep,
    "again": speed.after_an_edit,
    "check": check.trainer_script,
    "growth": scale.growth,
    "paperwork": scale.paperwork,
    "data": data.large_files,
    "gradients": large.gradients_of_1_5b,
    "depth": large.two_blocks_of_7b,
    "steps": large.steps_of_a_pretrained_model,
    "long": large.long_input,
    "large": large.shards_of_7b,
    "large-defaults": large.defaults_of_7b,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.partition(": ")[2])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or list(BENCHMARKS)
    for name in set(names) - set(BENCHMARKS):
        parser.error(f"{name} is not one of: {', '.join(BENCHMARKS)}")
    machine = survey_machine()
    print(f"{machine.num_cores} cores of {machine.cpu_name}, {machine.memory / 2**30:.0f} GiB free")
    num_missed = 0
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch:
        for name in names:
            for figure in BENCHMARKS[name](Path(scratch)):
                num_missed += not figure.is_met
                print(f"{'met   ' if figure.is_met else 'MISSED'} {name}: {figure.text}", flush=True)
    return int(num_missed > 0)


if __name__ == "__main__":
    sys.exit(main())
