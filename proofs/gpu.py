"""`python -m proofs.gpu [PART ...] [key=value ...]`: what to run on a GPU, in parts of under ten minutes.

Each part keeps its output in the folder, and report.md there holds every part that has run so far.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from runners.errors import unknown

_SECONDS, _SECONDS_TO_STOP = 540, 30
# The most telling first. `{out}` is a folder of the part's own.
PARTS = {
    "first": "matrix +sweep=qwen2 out={out}",
    "kernels": "matrix +sweep=kernels out={out}",
    "sharing": "matrix +sweep=sharing out={out}",
    "scripts": "matrix +sweep=trainers out={out}",
    "faults": "proofs.faults",
    "calibration": "matrix.calibrate --seeds=1 out={out}",
}


def run_part(name: str, folder: Path, overrides: Sequence[str]) -> bool:
    words = [*(word.format(out=folder / name) for word in PARTS[name].split()), *overrides]
    print(f"== {name}: python -m {shlex.join(words)}", flush=True)
    start = time.monotonic()
    # What a command concludes is on its standard output. Its progress goes straight to the terminal.
    with subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=_SECONDS)
            outcome = f"failed with exit code {process.returncode}" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.terminate()  # it then reports the cells that it has finished
            output, _ = process.communicate(timeout=_SECONDS_TO_STOP)
            outcome = "ran out of time"
    heading = f"## {name}: {outcome}, {time.monotonic() - start:.0f} s"
    print(f"{output}{heading}", flush=True)
    section = f"{heading}\n\n````\n$ python -m {shlex.join(words)}\n{output}````\n"
    (folder / f"{name}.md").write_text(section, encoding="utf-8")
    return outcome == "passed"


def write_report(folder: Path) -> None:
    sections = [
        path.read_text(encoding="utf-8")
        if (path := folder / f"{name}.md").exists()
        else f"## {name}: not run\n"
        for name in PARTS
    ]
    (folder / "report.md").write_text("\n".join(["# make test-gpu\n", *sections]), encoding="utf-8")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m proofs.gpu", description=__doc__.partition(": ")[2])
    parser.add_argument("words", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=Path("outputs", "gpu"))
    options = parser.parse_args(arguments)
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if word not in overrides] or list(PARTS)
    for name in set(names) - set(PARTS):
        parser.error(str(unknown("part", name, PARTS)))
    if not any(word.startswith("device=") for word in overrides):
        overrides.append("device=cuda")
    options.folder.mkdir(parents=True, exist_ok=True)
    num_failed = 0
    for name in names:
        (options.folder / f"{name}.md").unlink(missing_ok=True)  # a part that is killed leaves no older pass
        write_report(options.folder)
        num_failed += not run_part(name, options.folder, overrides)
    write_report(options.folder)
    print(f"Report: {options.folder / 'report.md'}")
    return int(num_failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
