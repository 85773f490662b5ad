"""Runs on each node of a job that spans several: torchrun, and under it this node's ranks."""

import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from runners import worker
from runners.base.processes import describe_exit
from runners.confinement.process import TEMPORARY
from runners.jobs.outputs import Crash, crash_file
from runners.launch.client import python_command
from runners.launch.cluster import NodePlan
from runners.launch.environment import hide_packages


def main() -> None:
    plan = NodePlan.read(Path(sys.argv[1]))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        sys.exit(_run_rank(plan))
    with tempfile.TemporaryDirectory(prefix="matrix-", ignore_cleanup_errors=True) as temporary:
        os.environ[TEMPORARY] = temporary
        sys.exit(_run_torchrun(plan))


def _run_torchrun(plan: NodePlan) -> int:
    signal.signal(signal.SIGUSR1, _pass_on)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    node = int(os.environ["SLURM_PROCID"])
    place = f"--nnodes={len(plan.shares)}", f"--node-rank={node}", f"--nproc-per-node={plan.shares[node]}"
    meeting = f"--master-addr={plan.address}", f"--master-port={plan.port}"
    rank_command = [*python_command(Path(sys.executable), __name__), sys.argv[1]]
    try:
        run.main([*place, *meeting, "--no-python", *rank_command])
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            # torchrun itself ends the others with SIGTERM, and gloo aborts those whose peer is gone.
            is_cause = failure.exitcode not in (-signal.SIGTERM, -signal.SIGABRT)
            if is_cause and not crash_file(plan.spec, rank).exists():
                message = describe_exit(failure.exitcode)
                Crash(time=0, message=message, is_usage_error=False).write(crash_file(plan.spec, rank))
        return 1
    return 0


def _pass_on(number: int, _frame: object) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)


def _run_rank(plan: NodePlan) -> int:
    log = os.open(plan.logs[int(os.environ["RANK"])], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    print(f"matrix: node {os.environ.get('SLURMD_NODENAME', socket.gethostname())}")
    hide_packages()
    code = worker.main(plan.spec)
    os._exit(code)  # skips the interpreter's shutdown, during which gloo can abort
