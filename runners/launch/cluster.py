"""Starts the ranks of one job across the nodes of a Slurm allocation: one torchrun on each."""

import math
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from runners.base.records import Record
from runners.errors import UsageError
from runners.launch.client import python_command

# Only these SLURM_ variables are passed to srun. The others describe the step that this process runs in, and
# would force the new step into the same shape.
_OF_THE_ALLOCATION = (
    "SLURM_CONF",
    "SLURM_JOB_ID",
    "SLURM_JOBID",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_CPUS_PER_NODE",
)
_FIX = "run matrix where Slurm's commands work, or leave the cell out with max_ranks="


class NodePlan(Record):
    spec: Path
    logs: tuple[Path, ...]  # by rank
    shares: tuple[int, ...]  # the number of ranks on each node
    address: str
    port: int


def num_allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def share_out(num_ranks: int, ranks_on_a_node: int, num_nodes: int) -> tuple[int, ...]:
    """How many ranks each node gets, when they are spread evenly over as few nodes as possible."""
    used = min(num_nodes, math.ceil(num_ranks / ranks_on_a_node))
    return tuple(num_ranks // used + (node < num_ranks % used) for node in range(used))


@contextmanager
def running_on_nodes(
    spec: Path, logs: Sequence[Path], shares: tuple[int, ...], python: Path, env: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the job's srun, which writes to `log`, and ends it after the block."""
    plan = spec.with_suffix(".span.json")
    NodePlan(spec=spec, logs=tuple(logs), shares=shares, address=_first_node(), port=_free_port()).write(plan)
    kept = [name for name in os.environ if not name.startswith("SLURM_") or name in _OF_THE_ALLOCATION]
    step = f"--nodes={len(shares)}", f"--ntasks={len(shares)}", "--ntasks-per-node=1", "--relative=0"
    options = "--overlap", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--label"
    with log.open("ab") as output:
        srun = subprocess.Popen(
            ["srun", *step, *options, *python_command(python, "runners.starters.node"), str(plan)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={name: os.environ[name] for name in kept} | dict(env),
            start_new_session=True,
        )
    try:
        yield srun
    finally:
        srun.terminate()  # srun then ends the step on every node. SIGKILL would give it no chance to
        with suppress(subprocess.TimeoutExpired):
            srun.wait(timeout=30)
        srun.kill()
        srun.wait()


def _first_node() -> str:
    """The address of the allocation's first node. Raises if Slurm's commands do not work here."""
    if missing := " or ".join(name for name in ("srun", "scontrol", "sinfo") if not shutil.which(name)):
        raise UsageError(f"the cell spans nodes, and PATH has no {missing}, as inside a container; {_FIX}")
    name = _first_word("scontrol", "show", "hostnames", os.environ.get("SLURM_JOB_NODELIST", ""))
    return _first_word("sinfo", "--all", "--noheader", f"--nodes={name}", "--format=%o")


def _first_word(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or not done.stdout.split():
        cause = done.stderr.strip().rpartition("\n")[2][:200] or "no answer"
        raise UsageError(f"the cell spans nodes, and {command[0]} could not name the first ({cause}); {_FIX}")
    return done.stdout.split()[0]


def _free_port() -> int:
    """A port that is free on every interface, since torchrun's store listens on all of them."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
