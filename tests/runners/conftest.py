import pytest

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.probe import Prober
from matrix.planning.workload import plan_workload
from runners.execute.caching.cache import open_cache
from runners.launch.launcher import Launcher


@pytest.fixture(scope="session")
def plan_cell():
    with Launcher() as launcher:

        def plan(*arguments):
            line = parse_command_line([*arguments, "dry_run=true"])
            requests = compose_requests(line)
            (task,) = plan_workload(
                requests, AxisResolver(Catalog(line.config_dirs)), Prober(launcher, open_cache(1)), False
            ).selected
            return task.cell

        yield plan
