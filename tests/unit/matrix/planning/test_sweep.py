import itertools

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from matrix.config.axes import AxisResolver
from matrix.config.catalog import Catalog
from matrix.config.command_line.argv import parse_command_line
from matrix.config.command_line.compose import compose_requests
from matrix.planning.sweep.expand import expand

CLEAN = "models: [qwen2]\ndtypes: [fp32, bf16]\nlayouts: [tp2_pp2]\nbackends: [megatron]\n"
VALUES = {
    "dtype": ["fp32", "bf16", "fp16"],
    "layout": ["single", "tp2", "pp2"],
    "backend": ["hf", "megatron"],
}


@pytest.fixture
def cells(write, tmp_path):
    def expand_file(content, *arguments, file="ours.yaml"):
        path = write(f"sweep/{file}", content)
        line = parse_command_line([f"+sweep={path.stem}", *arguments, "--config-dir", str(tmp_path)])
        (request,) = compose_requests(line)
        return expand(request, AxisResolver(Catalog(line.config_dirs)), lambda *_: lambda _: None)

    return expand_file


def subsets(axis):
    return st.lists(st.sampled_from(VALUES[axis]), min_size=1, max_size=3)


grids = st.fixed_dictionaries({axis: subsets(axis) for axis in VALUES})
patterns = st.fixed_dictionaries({"dtype": subsets("dtype")}, optional={"layout": subsets("layout")})


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    grids,
    st.lists(patterns, max_size=2),
    st.lists(grids, max_size=2),
    st.sampled_from([None, "fp32", "bf16"]),
)
def test_a_sweep_is_its_product_less_exclude_plus_include(cells, grid, exclude, include, typed):
    def holds(pattern, point):
        return all(point[axis] in values for axis, values in pattern.items())

    only = {"dtype": [typed]} if typed else {}
    universe = [dict(zip(VALUES, values, strict=True)) for values in itertools.product(*VALUES.values())]
    expected = [
        tuple(point.values())
        for point in universe
        if (holds(grid | only, point) and not any(holds(pattern, point) for pattern in exclude))
        or (holds(only, point) and any(holds(entry, point) for entry in include))
    ]
    content = {f"{axis}s": values for axis, values in grid.items()} | {"exclude": exclude, "include": include}
    found = cells(yaml.safe_dump(content), *([f"dtype={typed}"] if typed else []))
    assert sorted(point[1:4] for point in found) == sorted(expected)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("bf16", "BF16"),
        CLEAN.replace("bf16", "torch.bfloat16, bfloat16"),
        CLEAN.replace("tp2_pp2", "PP2_TP2, tp2_pp2"),
        CLEAN.replace("[megatron]", "' Megatron '"),
    ],
)
def test_a_file_as_people_save_it(cells, content):
    assert [point[:4] for point in cells(content)] == [
        ("qwen2", "fp32", "tp2_pp2", "megatron"),
        ("qwen2", "bf16", "tp2_pp2", "megatron"),
    ]


def test_yml(cells):
    assert len(cells(CLEAN, file="ours.yml")) == 2


def test_a_users_file_hides_the_shipped_one_and_says_so(cells, caplog):
    assert len(cells(CLEAN, file="qwen2.yaml")) == 2
    assert "in place of the shipped one" in caplog.text


def test_the_command_line_replaces_lists(cells):
    found = cells(
        CLEAN + "checks: [weights]", "sweep.layouts=[tp2,pp2]", "checks=[grads,logits]", "dtype=bf16"
    )
    assert [(point.layout, entry.checks) for point, entry in found.items()] == [
        ("tp2", ("logits", "grads")),
        ("pp2", ("logits", "grads")),
    ]


@pytest.mark.parametrize("name", ["owner/Model-1.5B", "/data/lr=1e-4/modèle (old)", "/a/it's"])
def test_a_hub_id_or_any_path_passes_through_hydra(cells, name):
    assert {point.model for point in cells(CLEAN, f"model={name}")} == {name}


@pytest.mark.parametrize(
    ("text", "arguments", "seeds", "is_in_id"),
    [
        ("seeds: [0, 1, 1]", [], [0, 1], True),
        ("seeds: 5", [], [5], False),
        ("seeds: [1, 2]", ["seed=0"], [0], False),
        ("seeds: [1, 2]\nexclude: {seed: 1}", [], [2], True),
        ("", ["seed=7"], [7], False),
    ],
)
def test_seeds_are_an_axis(cells, text, arguments, seeds, is_in_id):
    found = cells(f"models: [qwen2]\n{text}", *arguments)
    assert [point.seed for point in found] == seeds
    assert {entry.is_one_of_seeds for entry in found.values()} == {is_in_id}


def test_a_cover_holds_every_pair_that_exclude_leaves(cells):
    def pairs(points):
        return {pair for point in points for pair in itertools.combinations(point._asdict().items(), 2)}

    text = yaml.safe_dump({f"{axis}s": values for axis, values in VALUES.items()})
    text += (
        "seeds: [0, 1, 2]\nexclude: [{backend: hf, layout: pp2}, {dtype: fp16, layout: tp2, seed: [0, 1]}]\n"
    )
    whole, few = cells(text), cells(text, "sweep.cover=pairs")
    assert few.keys() < whole.keys()
    assert pairs(few) == pairs(whole)
    assert len(few) <= 15
