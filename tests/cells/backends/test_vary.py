import itertools
import shlex

import pytest

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog

VARY = """
extends: deepspeed
options: {zero_optimization: {stage: 1}}
vary:
  zero_optimization.overlap_comm: [null, true]
  mode: [null, {name: Fast one, options: {a.b: 1, c: [2, 3]}}]
"""


@pytest.fixture
def axes(write, tmp_path):
    def load(text=VARY, **more):
        for name, content in {"ours": text, **more}.items():
            write(f"backend/{name}.yaml", content)
        return AxisResolver(Catalog([tmp_path]))

    return load


@pytest.fixture(scope="module")
def folder(backend_folder):
    options = {"recompute_granularity": "selective"}
    vary = {"recompute_granularity": [None, "selective"], "batch_p2p_comm": [None, True]}
    return backend_folder({"ours": {"options": options, "vary": vary}})


def test_rows_run_with_their_own_options_and_seeds(run_matrix, folder):
    cells = "backend=ours", "sweep.seeds=[3,4]", "checks=[logits]", "depth=2"
    run = run_matrix("--config-dir", folder, *cells)
    assert run.code == 0, run.stdout + run.stderr
    idle = {row["reason"] for row in run.select(status="unsupported")}
    assert idle == {"batch_p2p_comm has no effect: the layout has no pp"}
    results = [run.result(cell=row["cell"]) for row in run.select(status="pass")]
    ran = [(each["cell"]["backend"]["options"], each["cell"]["seed"]) for each in results]
    assert ran == list(itertools.product([{}, {"recompute_granularity": "selective"}], [3, 4]))
    assert results[-1]["id"].startswith(
        "qwen2-fp32-single-ours_recompute_granularity_selective-random-seed_4"
    )
    assert results[0]["checks"][0]["error"] != results[1]["checks"][0]["error"]
    assert {each["cell"]["model"]["traits"]["num_layers"] for each in results} == {2}
    again = run_matrix(*shlex.split(results[-1]["rerun"])[3:])
    assert again.row("logits")["error"] == run.row("logits", cell=results[-1]["id"])["error"]


def test_a_cover_spends_no_cell_on_what_is_unsupported_but_shows_what_it_leaves_out(run_matrix, folder):
    axes = "backend=ours,hf", "layout=single,pp2,tp2,cp2", "dtype=fp32,bf16", "sweep.cover=pairs"
    lines = run_matrix("--config-dir", folder, *axes, "dry_run=true").stdout.splitlines()
    rows = [line.split() for line in lines if line.startswith("qwen2 ")]
    assert [row[2] for row in rows if "unsupported:" in row] == ["cp2"]
    with_option = {(row[1], row[2]) for row in rows if "batch_p2p_comm=true" in row[3]}
    assert with_option == {("fp32", "pp2"), ("bf16", "pp2")}
    assert {row[2] for row in rows if row[3] == "hf"} == {"single", "tp2"}
    assert len(rows) < 16


def test_a_cover_says_when_some_of_its_cells_are_left_out(run_matrix):
    axes = "backend=hf", "layout=single,tp2", "dtype=fp32,bf16", "sweep.cover=pairs", "dry_run=true"
    assert "Only 2 of those cells are left in this run" in run_matrix(*axes, "max_ranks=1").stdout
