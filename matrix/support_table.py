"""`python -m matrix.support_table`: which backend runs which layout and family, as the planner decides it."""

import pandas

from matrix.config.backend.backend_file import load_backend
from matrix.config.catalog import Catalog
from matrix.hunting.trials import Trials
from matrix.planning.models.locate import is_shipped_miniature
from runners.cell import Cell
from runners.launch.launcher import Launcher

LAYOUTS = (
    *("single", "tp2", "tp8", "tp2_sp", "pp2", "pp3", "pp2_vp2", "tp2_pp2", "dp2"),
    *("dp2_zero1", "dp2_zero2", "dp2_zero3", "pp2_dp2_zero1", "dp2_ep2", "cp2"),
)
_TRAINING = ("mtp_", "moe_", "muon_")  # a backend with such options only trains in another way


def support_table() -> str:
    catalog = Catalog()
    models = [name for name in catalog.names("model") if is_shipped_miniature(name, catalog)]
    backends = [load_backend(catalog, name) for name in catalog.names("backend")]
    # Only a run shows what a script or a server can do. The others run what their engine does.
    backends = [one for one in backends if not any(name.startswith(_TRAINING) for name in one.options)]
    engines = [one.name for one in backends if not (one.script or one.serve or one.vary or one.sampler)]
    cells = _runnable("bf16", models, engines)
    labels = {cell.backend.name: cell.backend.name for cell in cells}
    if without_bf16 := [name for name in engines if name not in labels]:
        cells += _runnable("fp32", models, without_bf16)
        labels |= {name: f"{name} (fp32)" for name in without_bf16}
    runs = {(cell.model.name, cell.layout.name, cell.backend.name) for cell in cells}

    with_experts = {cell.model.name for cell in cells if cell.model.traits.moe_layers}
    able = pandas.DataFrame(
        (labels[backend], layout, _in_few_words(names, models, with_experts))
        for backend in engines
        for layout in LAYOUTS
        if (names := [model for model in models if (model, layout, backend) in runs])
    ).set_axis(["Backends", "Layouts", "Models"], axis=1)
    by_backend = able.groupby(["Backends", "Models"], sort=False, as_index=False).agg(", ".join)
    merged = by_backend.groupby(["Layouts", "Models"], sort=False, as_index=False).agg(", ".join)
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [able.columns, ["---"] * 3, *merged[able.columns].values]
    )


def _runnable(dtype: str, models: list[str], backends: list[str]) -> list[Cell]:
    axes = {"dtype": [dtype], "model": models, "layout": LAYOUTS, "backend": backends}
    arguments = [f"{axis}=[{','.join(names)}]" for axis, names in axes.items()]
    with Launcher() as launcher:
        tasks = Trials(launcher).plan(arguments, runs_here=False).selected
    return [task.cell for task in tasks if task.cell.runnable]


def _in_few_words(able: list[str], models: list[str], with_experts: set[str]) -> str:
    def listed(names: list[str]) -> str:
        if not with_experts <= set(names):
            return ", ".join(names)
        others = ", ".join(name for name in names if name not in with_experts)
        return f"{others} and those with experts".removeprefix(" and ")

    if not (unable := [model for model in models if model not in able]):
        return "all"
    return min(listed(able), f"all but {listed(unable)}", key=len)


if __name__ == "__main__":
    print(support_table())
