"""The memory that a cell's jobs take, beside what was estimated for them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.timing import Figure
from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.probe import Prober
from matrix.planning.workload import plan_workload
from runners.execute.caching.cache import open_cache
from runners.execute.fitting import sizing
from runners.launch.launcher import Launcher

GIB = 1 << 30


class Peaks:
    """Of anonymous memory: the kernel can drop a mapped file's pages, and not these."""

    def __init__(self) -> None:
        self.by_job: dict[str, int] = defaultdict(int)  # beyond what the job shares with its parent
        self.total = 0

    def watch(self, driver: psutil.Process) -> None:
        total = _anonymous(driver)
        for parent in driver.children():
            total += (shared := _anonymous(parent))
            for job in parent.children():
                total += (own := _anonymous(job) - shared)
                log = Path(f"/proc/{job.pid}/fd/1").resolve()
                self.by_job[log.stem] = max(self.by_job[log.stem], own)
        self.total = max(self.total, total)

    def against_estimates(self, arguments: Sequence[str]) -> Figure:
        with Launcher() as launcher:
            requests = compose_requests(parse_command_line([*arguments, "dry_run=true"]))
            (task,) = plan_workload(
                requests, AxisResolver(Catalog()), Prober(launcher, open_cache(1)), False
            ).selected
        ranks = max(
            sum(peak for job, peak in self.by_job.items() if job.startswith(launch))
            for launch in ("rank", "reload-rank")
        )
        largest = max(sizing.launches(task.cell), key=sizing.launch_bytes)
        # A page that a job copies from its parent does not show in these peaks, so its allowance is left out.
        pairs = {
            "the reference and judge": (
                max(self.by_job["reference"], self.by_job["judge"]),
                sizing.reference_bytes(task.cell) - sizing.PROCESS_BYTES,
            ),
            "the ranks": (
                ranks,
                sizing.launch_bytes(largest) - largest.layout.num_ranks * sizing.PROCESS_BYTES,
            ),
        }
        texts = (
            f"{who} {peak / GIB:.2f} GiB, estimated {guess / GIB:.2f}" for who, (peak, guess) in pairs.items()
        )
        return Figure(
            f"{'; '.join(texts)} (within 30%)",
            all(abs(guess / peak - 1) <= 0.3 for peak, guess in pairs.values()),
        )


def _anonymous(process: psutil.Process) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) << 10 if found else 0
