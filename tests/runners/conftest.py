import pytest

from matrix.argv import parse_command_line
from matrix.axes import Axes
from matrix.campaign import plan_campaign
from matrix.catalog import Catalog
from matrix.compose import compose_requests
from matrix.probe import Prober
from matrix.schedule import open_cache
from runners.launch.launcher import Launcher


@pytest.fixture(scope="session")
def plan_cell():
    with Launcher() as launcher:

        def plan(*arguments):
            requests = compose_requests(parse_command_line([*arguments, "dry_run=true"]))
            (task,) = plan_campaign(
                requests, Axes(Catalog()), Prober(launcher, open_cache(1)), False
            ).selected
            return task.cell

        yield plan
