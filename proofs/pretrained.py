"""`python -m proofs.pretrained`: counts the alarms in correct cells with pretrained weights and real text."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import pandas

from matrix.calibrate import print_summary, read_ratios
from matrix.cli import execute
from matrix.running.interrupts import exit_code_of
from proofs.faults import CONF
from runners.launch.launcher import Launcher

_DEPTHS = {"shallow": ["depth=2"], "deeper": ["depth=6"], "whole": []}  # by the end of each sweep's name


def write_prose(file: Path) -> None:
    """The paragraphs of Python's language reference, which comes with the interpreter."""
    paragraphs = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(text for text in paragraphs if len(text) > 200 and text[0].isupper() and text[-1] == ".")
    file.write_text("\n".join(json.dumps({"text": text}) for text in prose))


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m proofs.pretrained", description=__doc__.partition(": ")[2])
    parser.add_argument("--sweeps", nargs="+", choices=_DEPTHS, default=list(_DEPTHS))
    parser.add_argument("--seeds", type=int, default=5, help="how many (default: 5)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a folder to keep the runs in")
    options, overrides = parser.parse_known_args(arguments)
    reports, ratios = [], []
    with tempfile.TemporaryDirectory(prefix="matrix-") as scratch, Launcher() as launcher:
        write_prose(prose := Path(scratch, "prose.jsonl"))
        common = ["--config-dir", str(CONF), f"input={prose}", "batch_size=8", "length=33", *overrides]
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        for seed, sweep in itertools.product(seeds, options.sweeps):
            out = (options.out or Path(scratch)) / f"{sweep}{seed}"
            own = [f"+sweep=pretrained_{sweep}", *_DEPTHS[sweep], f"seed={seed}", f"out={out}"]
            outcome = execute([*common, *own], launcher)
            if not outcome:  # a dry run
                continue
            if outcome.report.interrupted:
                raise KeyboardInterrupt
            reports.append(outcome.report)
            ratios.append(read_ratios(out))
    if not reports:
        return 0
    print_summary(reports, pandas.concat(ratios))
    return max(report.exit_code for report in reports)


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: main(sys.argv[1:])))
