import itertools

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
    assert nested.first_backend().options == {"zero_optimization": {"overlap_comm": False}}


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


def test_a_row_unsets_what_only_its_neighbours_set_and_never_what_it_names(axes):
    found = axes("vary: {group: [null, {name: on, options: {a: 1, b.c: 2}}], a: [null, 1], b: [null]}")
    assert {"a", "b.c"} <= set(found.backend("ours+defaults").unset)
    assert found.backend("ours+group=true").unset == ("group",)


def test_two_lists_may_not_disagree_on_an_option(axes):
    with pytest.raises(UsageError, match="group and a both set a"):
        axes("vary: {group: [{name: one, options: {a: 1}}], a: [null, 2]}").rows("ours")
