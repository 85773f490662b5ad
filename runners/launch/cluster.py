"""Starts the ranks of one job across the nodes of a Slurm allocation: one torchrun on each."""

import math
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from runners.base.records import Record
from runners.errors import UsageError
from runners.jobs.outputs import Crash, crash_file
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


class SpanningJob:
    def __init__(
        self, spec: Path, logs: Sequence[Path], shares: tuple[int, ...], python: Path, env: Mapping[str, str]
    ) -> None:
        self.log = logs[0].with_name(f"{spec.stem}-nodes.log")
        self._srun: subprocess.Popen[bytes] | None = None
        try:
            address = _first_node()
        except UsageError as error:
            # Recording the error as a crash of rank 0 fails this cell alone, and lets the run go on.
            Crash(time=0, message=str(error), is_usage_error=True).write(crash_file(spec, 0))
            return
        plan = spec.with_suffix(".span.json")
        NodePlan(spec=spec, logs=tuple(logs), shares=shares, address=address, port=_free_port()).write(plan)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SLURM_") or name in _OF_THE_ALLOCATION
        }
        step = f"--nodes={len(shares)}", f"--ntasks={len(shares)}", "--ntasks-per-node=1", "--relative=0"
        options = "--overlap", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--label"
        with self.log.open("ab") as log:
            self._srun = subprocess.Popen(
                ["srun", *step, *options, *python_command(python, "runners.starters.node"), str(plan)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, **env},
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._srun.poll() if self._srun else 1

    def dump_stacks(self) -> None:
        if self._srun:
            self._srun.send_signal(signal.SIGUSR1)  # srun passes it on

    def end(self) -> None:
        """Sends SIGTERM first, on which srun ends the step on every node. SIGKILL gives it no chance to."""
        if not self._srun:
            return
        self._srun.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(timeout=30)
        self._srun.kill()
        self._srun.wait()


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
