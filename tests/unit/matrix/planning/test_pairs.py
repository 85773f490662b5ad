import itertools

from hypothesis import given
from hypothesis import strategies as st

from matrix.planning.sweep.pairs import Space, cover


def pairs_of(rows):
    return {frozenset(pair) for row in rows for pair in itertools.combinations(row.items(), 2)}


def all_rows(factors):
    return [dict(zip(factors, values, strict=True)) for values in itertools.product(*factors.values())]


def test_four_axes_of_three_values_take_at_most_15_rows():
    factors = dict.fromkeys("abcd", (0, 1, 2))
    rows = cover([Space(factors, {}, lambda row: None)]).rows
    assert len(rows) <= 15
    assert pairs_of(rows) == pairs_of(all_rows(factors))


sizes = st.integers(1, 4).map(lambda size: tuple(range(size)))
# An option at its first value is unset, and stands in no cell's way.
clashes = st.dictionaries(st.sampled_from("abc"), st.integers(0, 3), min_size=1).flatmap(
    lambda axes: st.dictionaries(st.sampled_from("xy"), st.integers(1, 3)).map(axes.__or__)
)


@given(
    st.fixed_dictionaries(dict.fromkeys("abc", sizes)),
    st.fixed_dictionaries(dict.fromkeys("xy", sizes)),
    st.lists(clashes, max_size=8),
)
def test_the_rows_hold_just_the_supported_pairs_and_are_the_same_each_time(axes, options, rules):
    def why_not(row):
        return next((str(rule) for rule in rules if rule.items() <= row.items()), None)

    found = cover([Space(axes, options, why_not)])
    supported = pairs_of(row for row in all_rows(axes | options) if not why_not(row))
    assert not any(map(why_not, found.rows))
    assert pairs_of(found.rows) == supported
    assert found.num_held == len(supported)
    assert found == cover([Space(axes, options, why_not)])


def test_an_option_that_needs_two_others_is_covered():
    def why_not(row):
        return next((f"x needs {name}" for name in "yz" if row["x"] and not row[name]), None)

    rows = cover([Space({"a": (0, 1, 2)}, dict.fromkeys("xyz", (0, 1)), why_not)]).rows
    assert {row["a"] for row in rows if row["x"]} == {0, 1, 2}
