"""A field of someone's Megatron config agrees with the model's only if it means the same."""

import pytest

from runners.backends.megatron.settings.fields import agrees, is_unread

DENSE = {"num_layers": 4, "kv_channels": 16, "add_bias_linear": False, "layernorm_epsilon": 1e-6}
EXPERTS = DENSE | {"num_moe_experts": 4}
MIXED = EXPERTS | {"moe_layer_freq": [1, 0, 1, 0]}
WINDOWS = DENSE | {"window_size": (3, 0), "window_attn_skip_freq": [1, 0, 1, 0]}


@pytest.mark.parametrize(
    ("needed", "name", "same", "other"),
    [
        (EXPERTS, "moe_layer_freq", 1, 2),
        (MIXED, "moe_layer_freq", 2, 1),
        (MIXED, "moe_layer_freq", "([1]+[0])*2", None),
        (WINDOWS, "window_size", "3,0", [4, 0]),
        (WINDOWS, "window_size", [3, 0], None),
        (WINDOWS, "window_attn_skip_freq", 2, None),
        (DENSE, "softmax_scale", 0.25, 0),
        (DENSE, "seq_len_interpolation_factor", 1, 2),
        (DENSE, "no_rope_freq", [0, 0, 0, 0], [0, 0, 0, 1]),
        (DENSE, "qk_layernorm", False, True),
        (DENSE, "activation_func_clamp_value", None, 0),
    ],
)
def test_another_spelling_agrees_and_another_value_does_not(needed, name, same, other):
    assert agrees(name, same, needed)
    assert not agrees(name, other, needed)


def test_numbers_are_compared_exactly_unless_a_tolerance_is_given():
    assert not agrees("layernorm_epsilon", 1.00000001e-6, DENSE)
    assert agrees("layernorm_epsilon", 1.00000001e-6, DENSE, rel_tol=1e-7)
    assert not agrees("layernorm_epsilon", 1.000001e-6, DENSE, rel_tol=1e-7)


def test_the_dense_mlps_size_is_unread_only_if_every_layer_has_experts():
    assert [is_unread("ffn_hidden_size", needed) for needed in (DENSE, MIXED, EXPERTS)] == [
        False,
        False,
        True,
    ]
