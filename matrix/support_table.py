"""`python -m matrix.support_table`: which backend runs which layout and family, as the planner decides it."""

import pandas

from matrix.config.argv import parse_command_line
from matrix.config.axes import Axes
from matrix.config.catalog import Catalog
from matrix.config.compose import compose_requests
from matrix.planning.models import is_shipped_miniature
from matrix.planning.probe import Prober
from matrix.planning.workload import plan_workload
from runners.execute.cache import open_cache
from runners.launch.launcher import Launcher

LAYOUTS = (
    *("single", "tp2", "tp8", "tp2_sp", "pp2", "pp3", "pp2_vp2", "tp2_pp2", "dp2"),
    *("dp2_zero1", "dp2_zero2", "dp2_zero3", "pp2_dp2_zero1", "dp2_ep2", "cp2"),
)


def support_table() -> str:
    catalog = Catalog()
    models = [name for name in catalog.names("model") if is_shipped_miniature(name, catalog)]
    axes = {"model": models, "layout": LAYOUTS, "backend": catalog.names("backend")}
    requests = compose_requests(
        parse_command_line(["dtype=bf16", *(f"{axis}=[{','.join(names)}]" for axis, names in axes.items())])
    )
    with Launcher() as launcher:
        prober = Prober(launcher, open_cache(requests[0].settings.cache_gib))
        tasks = plan_workload(requests, Axes(catalog), prober, runs_here=False).selected
    runs = {tuple(getattr(task.cell, axis).name for axis in axes) for task in tasks if task.cell.runnable}

    def entry(layout: str, backend: str) -> str:
        able = [model for model in models if (model, layout, backend) in runs]
        unable = [model for model in models if model not in able]
        if not able or not unable:
            return "all" if able else ""
        return ", ".join(able) if len(able) < len(unable) else f"all but {', '.join(unable)}"

    rows = [[layout, *(entry(layout, backend) for backend in axes["backend"])] for layout in LAYOUTS]
    return pandas.DataFrame(rows, columns=["layout", *axes["backend"]]).to_markdown(index=False)


if __name__ == "__main__":
    print(support_table())
