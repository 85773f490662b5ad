import itertools
import shlex

import pytest

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from runners.cell import cell_id
from runners.errors import UsageError
from runners.result import Axes as Names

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


def test_each_combination_is_a_row_with_its_options(axes):
    names = list((found := axes()).rows("ours").names())
    both = "ours+zero_optimization.overlap_comm=true+mode=fast_one"
    assert names == ["ours+defaults", "ours+mode=fast_one", "ours+zero_optimization.overlap_comm=true", both]
    assert [found.backend(name).name for name in names] == names
    zero = {"stage": 1, "overlap_comm": True}
    assert found.backend(both).options == {"zero_optimization": zero, "a": {"b": 1}, "c": [2, 3]}
    assert found.canonical("backend", "OURS + Mode=fast_one+zero_optimization.overlap_comm=True") == both


def test_a_nested_option_reads_as_its_dotted_path(axes):
    nested = axes("vary: {zero_optimization: {overlap_comm: [no, yes]}}").rows("ours")
    assert [name.rpartition("=")[2] for name in nested.names()] == ["false", "true"]
    assert nested.first().options == {"zero_optimization": {"overlap_comm": False}}


@pytest.mark.parametrize(
    ("child", "count"), [("", 4), ("vary: {}", 1), ("vary: {mode: [1, 2, 3]}", 6), ("options: {c: 1}", 2)]
)
def test_a_file_inherits_the_axes_that_it_does_not_settle(axes, child, count):
    assert len(axes(child=f"extends: ours\n{child}").rows("child")) == count


@pytest.mark.parametrize(
    ("text", "typed", "message"),
    [
        ("vary: [a]", "ours", "vary takes options with their values"),
        ("vary: {a: true}", "ours", "a needs a list of values"),
        ("vary: {a: []}", "ours", "a needs a list of values"),
        ("vary: {a: [1, '1']}", "ours", "two values of a read as 1"),
        (VARY, "ours+mod=fast_one", "Did you mean 'mode'?"),
        (VARY, "ours+mode=slow", "Choose from: fast_one, null."),
        (VARY, "hf+a=1", "hf has no `vary`"),
        ("serve: run {port}\nvary: {api_key: [secret]}", "ours", "reports show the command"),
    ],
)
def test_a_mistake_is_named(axes, text, typed, message):
    with pytest.raises(UsageError, match=message):
        axes(text).backend(typed)


def test_ids_are_readable_distinct_and_short_enough_for_a_folder():
    names = itertools.islice(AxisResolver(Catalog()).rows("megatron_options").names(), 0, None, 7)
    ids = [
        cell_id(Names(model="m" * 50, dtype="bf16", layout="tp2", backend=n, input="i" * 50)) for n in names
    ]
    assert len(set(ids)) == len(ids)
    assert max(map(len, ids)) < 200
    assert "-megatron_options_recompute_block_overlap_params_" in ids[-1]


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


def test_a_row_unsets_what_only_its_neighbours_set_and_never_what_it_names(axes):
    found = axes("vary: {group: [null, {name: on, options: {a: 1, b.c: 2}}], a: [null, 1], b: [null]}")
    assert {"a", "b.c"} <= set(found.backend("ours+defaults").unset)
    assert found.backend("ours+group=true").unset == ("group",)


def test_two_lists_may_not_disagree_on_an_option(axes):
    with pytest.raises(UsageError, match="group and a both set a"):
        axes("vary: {group: [{name: one, options: {a: 1}}], a: [null, 2]}").rows("ours")


def test_a_cover_says_when_some_of_its_cells_are_left_out(run_matrix):
    axes = "backend=hf", "layout=single,tp2", "dtype=fp32,bf16", "sweep.cover=pairs", "dry_run=true"
    assert "Only 2 of those cells are left in this run" in run_matrix(*axes, "max_ranks=1").stdout
