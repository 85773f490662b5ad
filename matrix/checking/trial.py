"""Runs a command once, as far as its model or its first update."""

from collections.abc import Sequence
from dataclasses import dataclass

from matrix.checking.files import SWEEP, Draft, write_files
from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.probe import Prober
from matrix.planning.workload import plan_workload
from matrix.running.schedule import make_runner
from runners.errors import UsageError
from runners.execute.sites import clean_site
from runners.execute.stages.survey import Aim, Surveyed
from runners.launch.launcher import Launcher
from runners.launch.site import Site
from runners.privacy.private import private_folder
from runners.privacy.redactor import redactor_of

# The user's other settings choose among cells, or say what becomes of their results.
_APPLIED = (
    "depth",
    "device",
    "seed",
    "timeout",
    "trust_remote_code",
    "pip",
    "max_cpu_ranks",
    "ranks_per_gpu",
)


@dataclass(frozen=True)
class Trials:
    launcher: Launcher
    settings: Sequence[str]  # as they were typed

    def run(self, draft: Draft, aim: Aim) -> Surveyed:
        applied = [word for word in self.settings if word.lstrip("+").partition("=")[0] in _APPLIED]
        with private_folder() as private:
            write_files(draft, private / "conf")
            line = parse_command_line(
                ["--config-dir", str(private / "conf"), f"+sweep={SWEEP}", "checks=[loss]", *applied]
            )
            (request,) = compose_requests(line)
            runner = make_runner(request.settings, self.launcher)
            self.launcher.warm_up(clean_site([], Site(runner.device)))
            axes, prober = AxisResolver(Catalog(line.config_dirs)), Prober(self.launcher, runner.cache)
            (task,) = plan_workload([request], axes, prober, runs_here=True).selected
            if not task.cell.runnable:
                raise UsageError(f"The command cannot be tested: {next(iter(task.cell.obstacles.values()))}.")
            surveyed = runner.survey(task.cell, private / "cell", aim)
        shown = redactor_of(task.cell).output
        return surveyed.but(
            failure=shown(surveyed.failure),
            log_tail=shown(surveyed.log_tail),
            had_vision_tower=bool(task.cell.model.traits.vision),
        )
