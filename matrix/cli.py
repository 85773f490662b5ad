"""The command line. `execute` is the whole flow."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import CommandLine, parse_command_line
from matrix.config.command_line.compose import JobRequest, compose_requests
from matrix.config.command_line.help import help_text, listing
from matrix.config.settings import Settings
from matrix.planning.dry_run import describe_workload
from matrix.planning.probe import Prober
from matrix.planning.workload import Workload, plan_workload
from matrix.running.earlier_run import read_baseline
from matrix.running.interrupts import exit_code_of, ignore_interrupts, interruptible
from matrix.running.locks import claim
from matrix.running.multirun import run_multirun
from matrix.running.out import RunPlan, begin_run, new_folder
from matrix.running.ownership import require_ours
from matrix.running.publish import publish
from matrix.running.schedule import Scheduler
from matrix.running.withdrawal import withdraw
from matrix.running.work import Assignment, make_plan, share_out_work
from reports.formats.table import to_frame
from reports.formats.terminal import live_progress
from reports.report import Report
from runners.errors import UsageError
from runners.execute.caching.cache import open_cache
from runners.launch.launcher import Launcher
from runners.launch.machine.devices import survey_machine
from runners.privacy.published.results import shown_config
from runners.privacy.redactor import Redactor, redact_message
from runners.privacy.secrets.declared import DeclaredValues, as_setting, references, set_declared

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Outcome:
    report: Report
    out: Path


def main(arguments: Sequence[str], launcher: Launcher | None = None) -> int:
    def command() -> int:
        outcome = execute(arguments, launcher)
        return outcome.report.exit_code if outcome else 0

    return exit_code_of(command)


def execute(arguments: Sequence[str], launcher: Launcher | None = None) -> Outcome | None:
    """Runs a command line. Returns None if it only prints something, as `--help` and a dry run do.

    A caller's `launcher` keeps its warm parents for the next command, unless this one ends early.
    """
    set_declared(DeclaredValues())
    line = parse_command_line(arguments)
    catalog = Catalog(line.config_dirs)
    if line.wants_help:
        print(help_text(catalog))
        return None
    requests = compose_requests(line)
    settings = requests[0].settings  # read only for the settings that all jobs share
    if line.wants_settings:
        given = settings.model_dump(mode="json", exclude_unset=True)
        print(yaml.safe_dump(shown_config(given, Redactor(references())), sort_keys=False), end="")
        return None
    out = settings.out.expanduser() if settings.out else None
    used_out = out if out and out.exists() and not settings.dry_run else None
    with interruptible(), ExitStack() as own_launcher, ExitStack() as claims:
        launcher = launcher or own_launcher.enter_context(Launcher())
        if used_out:
            require_ours(used_out)
            claims.enter_context(claim(used_out))
            withdraw(used_out)
        _require_something_to_run(settings, catalog)
        baseline = read_baseline(settings.baseline) if settings.baseline else None
        cache = open_cache(settings.cache_gib, launcher.inventory)
        workload = _plan(line, requests, catalog, Prober(launcher, cache))
        if settings.dry_run:
            print(redact_message(describe_workload(workload)))
            return None
        out = out or new_folder()
        if not used_out:  # a new folder is made only now, so that a refused command leaves none
            claims.enter_context(claim(out))
        plan = make_plan(workload).but(baseline=baseline and baseline.but(name=as_setting(baseline.name)))
        begin_run(out, plan)
        interrupted = _run_jobs(line, share_out_work(workload, out, plan.run_id), launcher, out, plan)
        own_launcher.close()  # frees the parents' memory, and lets `trim` evict what `pip` installed
        report = publish(out, plan, interrupted)
        cache.trim()
    return Outcome(report, out)


def _plan(line: CommandLine, requests: Sequence[JobRequest], catalog: Catalog, prober: Prober) -> Workload:
    workload = plan_workload(requests, AxisResolver(catalog), prober, not line.multirun)
    may_use_gpus = any(request.settings.device != "cpu" for request in requests)
    if may_use_gpus and not requests[0].settings.dry_run and (gpus := survey_machine().gpus):
        prober.require_cuda(gpus[0])
    return workload


def _run_jobs(
    line: CommandLine, jobs: list[Assignment], launcher: Launcher, out: Path, plan: RunPlan
) -> bool:
    """Runs the jobs, and returns whether they were interrupted."""
    try:
        try:
            if line.multirun:
                run_multirun(line, jobs, launcher)
            else:
                with live_progress(len(jobs[0].tasks)) as on_result:
                    Scheduler(jobs[0], launcher, on_result).run()
        finally:
            ignore_interrupts()  # only the reports are left
    except KeyboardInterrupt:
        return True
    except Exception:
        publish(out, plan)  # still report the cells that finished
        raise
    return False


def _require_something_to_run(settings: Settings, catalog: Catalog) -> None:
    if not settings.names_cells:
        raise UsageError(
            f"Choose a sweep with +sweep=NAME, or a cell with model=NAME. --help says more.\n\n"
            f"{listing(catalog, 'sweep')}"
        )
    if settings.watch:
        raise UsageError("Only `python -m matrix` takes watch=true, typed as that.")
    if settings.resume and not settings.out:
        raise UsageError("resume=true needs the folder of the earlier run, as out=FOLDER.")


def run_to_frame(arguments: Sequence[str]) -> "pandas.DataFrame":
    try:
        outcome = execute(arguments)
    except UsageError as error:
        raise type(error)(redact_message(str(error))) from None
    frame = to_frame(outcome.report.results if outcome else [])
    if outcome:
        if outcome.report.interrupted:
            raise KeyboardInterrupt
        frame.attrs.update(exit_code=outcome.report.exit_code, out=outcome.out)
    return frame
