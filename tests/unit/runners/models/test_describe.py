import pytest
from transformers import AutoConfig

from runners.backends.megatron.settings.translate import find_gaps
from runners.errors import UsageError
from runners.models.describe.job import describe
from runners.models.hf.config import parse_config
from runners.models.miniature.config import shrunk_configs
from runners.models.miniature.layers import layer_structures

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 4.0}


def miniature_of(family, **fields):
    config = AutoConfig.for_model(family, **fields)
    traits = describe(config)
    return traits, describe(parse_config(next(shrunk_configs(config, traits, False)), None, False))


@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "mistral", "mixtral", "qwen3_moe", "gemma2", "phi3", "olmo2", "deepseek_v3", "gpt_oss"],
)
def test_a_miniature_keeps_the_traits(family):
    full, small = miniature_of(family)
    assert (small.num_layers, small.vocab_size) == (8, 257)
    assert small.num_parameters < 12e6 < full.num_parameters
    assert (small.head_size, small.tied) == (full.head_size, full.tied)
    assert list(find_gaps(small)) == list(find_gaps(full))
    assert (small.num_kv_heads < small.num_heads) == (full.num_kv_heads < full.num_heads)
    assert bool(small.moe_layers) == bool(full.moe_layers)
    assert {8 if window else None for window in full.windows} == set(small.windows)


def test_sizes_that_depend_on_each_other_shrink_together():
    _, small = miniature_of("deepseek_v3")
    sizes = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "q_lora_rank": 48, "kv_lora_rank": 32}
    assert {name: small.config.values[name] for name in sizes} == sizes
    assert small.moe_layers == (3, 4, 5, 6, 7)


def test_a_miniature_keeps_every_kind_of_layer():
    full, small = miniature_of("qwen3_next")
    assert set(layer_structures(small)) == set(layer_structures(full))
    assert small.recurrent_layers == (0, 1, 2, 4, 5, 6)


def test_yarn_and_the_clamp_are_reached_in_a_miniature():
    values = miniature_of("gpt_oss")[1].config.values
    assert (values["rope_parameters"]["original_max_position_embeddings"], values["swiglu_limit"]) == (8, 2)


def test_a_window_that_starts_late_is_kept():
    _, small = miniature_of("qwen2", use_sliding_window=True, max_window_layers=28)
    assert small.windows == (None,) * 7 + (8,)


def test_a_window_that_is_switched_off_is_none():
    assert not any(
        describe(AutoConfig.for_model("qwen2", sliding_window=131072, use_sliding_window=False)).windows
    )


@pytest.mark.parametrize(
    ("family", "fields", "gap"),
    [
        ("qwen2", {"rope_parameters": DYNAMIC}, "rope_type=dynamic"),
        ("llama", {"hidden_act": "mish"}, "hidden_act=mish"),
        ("llama", {"attention_bias": True}, "a bias on only one"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("gemma2", {}, "the family gemma2"),
    ],
)
def test_what_megatron_cannot_express_is_named(family, fields, gap):
    (found,) = find_gaps(describe(AutoConfig.for_model(family, **fields)))
    assert gap in found


def test_an_encoder_decoder_is_refused():
    with pytest.raises(UsageError, match="not a decoder-only"):
        describe(AutoConfig.for_model("t5"))


def test_remote_code_needs_the_opt_in():
    with pytest.raises(UsageError, match="trust_remote_code=true"):
        parse_config({"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}, None, False)
