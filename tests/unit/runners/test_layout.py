import pytest
from hypothesis import given
from hypothesis import strategies as st

from runners.errors import UsageError
from runners.layout import Layout, parse_layout


@st.composite
def layouts(draw):
    tp, pp, ep, cp, copies = (draw(st.integers(1, 4)) for _ in range(5))
    return Layout(
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        dp=ep * copies,
        vp=draw(st.integers(1, 3)) if pp > 1 else 1,
        sp=tp > 1 and draw(st.booleans()),
        zero=draw(st.integers(0, 3)) if ep * copies > 1 else 0,
    )


@given(layouts(), st.randoms())
def test_parts_parse_in_any_order_and_case(layout, random):
    words = [random.choice([word, word.upper()]) for word in layout.name.split("_")]
    random.shuffle(words)
    assert parse_layout(f" {'_'.join(words)} ") == layout


@given(st.text("tpdvecszro0123_ ", max_size=12))
def test_any_text_is_a_layout_or_a_usage_error(text):
    try:
        layout = parse_layout(text)
    except UsageError as error:
        assert "ayout" in str(error)
    else:
        assert parse_layout(layout.name) == layout


def test_ep_vp_and_sp_add_no_ranks():
    assert parse_layout("tp2_pp2_vp2_dp4_ep2_cp2_sp").num_ranks == 32


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tp2_tp4", "tp twice"),
        ("vp2", "vp needs pp"),
        ("sp", "sp needs tp"),
        ("zero1", "zero needs dp"),
        ("dp2_zero4", "stages"),
        ("dp2_ep4", "4 must divide 2"),
        ("tp0", "start at 1"),
        ("singel", "Did you mean 'single'"),
    ],
)
def test_bad_layout(name, message):
    with pytest.raises(UsageError, match=message):
        parse_layout(name)
