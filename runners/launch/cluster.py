"""Starts the ranks of one job across the nodes of a Slurm allocation: one torchrun on each."""

import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from runners.launch.client import python_command
from runners.launch.node import Span

# They describe the step that this process runs in, and would bind the new step to the same shape.
_OF_THE_ALLOCATION = (
    "SLURM_CONF",
    "SLURM_JOB_ID",
    "SLURM_JOBID",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_CPUS_PER_NODE",
)


def num_allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1))


def share_out(num_ranks: int, ranks_on_a_node: int, num_nodes: int) -> tuple[int, ...]:
    """The ranks on each of as few nodes as will do."""
    used = min(num_nodes, -(-num_ranks // ranks_on_a_node))
    return tuple(num_ranks // used + (node < num_ranks % used) for node in range(used))


class SpanningJob:
    def __init__(
        self, spec: Path, logs: Sequence[Path], shares: tuple[int, ...], python: Path, env: Mapping[str, str]
    ) -> None:
        self.log = logs[0].with_name(f"{spec.stem}-nodes.log")
        request = spec.with_suffix(".span.json")
        Span(spec=spec, logs=tuple(logs), shares=shares, address=_first_node(), port=_free_port()).write(
            request
        )
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SLURM_") or name in _OF_THE_ALLOCATION
        }
        step = f"--nodes={len(shares)}", f"--ntasks={len(shares)}", "--ntasks-per-node=1", "--relative=0"
        options = "--overlap", "--whole", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL", "--label"
        with self.log.open("ab") as log:
            self._srun = subprocess.Popen(
                ["srun", *step, *options, *python_command(python, "runners.launch.node"), str(request)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, **env},
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._srun.poll()

    def dump_stacks(self) -> None:
        self._srun.send_signal(signal.SIGUSR1)  # srun passes it on

    def end(self) -> None:
        """On SIGTERM srun kills the step on every node. Killed outright, it could not."""
        self._srun.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(timeout=30)
        self._srun.kill()
        self._srun.wait()


def _first_node() -> str:
    def first_word(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]

    name = first_word("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"])
    return first_word("sinfo", "--noheader", f"--nodes={name}", "--format=%o")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
