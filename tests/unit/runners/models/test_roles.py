from collections import defaultdict

import pytest
import torch
from transformers import AutoConfig

from runners.models.describe.job import describe
from runners.models.describe.roles import list_parameters
from runners.models.hf.config import build_empty


def modules_by_role(family, **fields):
    found = defaultdict(set)
    for parameter in describe(AutoConfig.for_model(family, **fields)).parameters.parameters.values():
        found[parameter.role].add(parameter.local_name.removesuffix(".weight").removesuffix(".bias"))
    return found


def test_the_roles_in_a_mixture_of_experts():
    roles = modules_by_role("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0])
    assert roles == {
        "embedding": {"model.embed_tokens"},
        "attention": {f"self_attn.{letter}_proj" for letter in "qkvo"},
        "mlp": {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"},
        "router": {"mlp.gate"},
        "expert": {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
        "norm": {
            "input_layernorm",
            "post_attention_layernorm",
            "self_attn.q_norm",
            "self_attn.k_norm",
            "model.norm",
        },
        "head": {"lm_head"},
    }


def test_a_tied_head_is_another_name_of_the_embedding():
    parameters = describe(AutoConfig.for_model("gpt2")).parameters
    assert "lm_head.weight" not in parameters
    assert parameters.first_names["lm_head.weight"] == "transformer.wte.weight"


@pytest.fixture
def altered():
    config = AutoConfig.for_model("qwen2", num_hidden_layers=1)
    model = build_empty(config)
    block = model.model.layers[0]
    block.self_attn.conv = torch.nn.Conv1d(4, 4, 3)
    block.self_attn.conv.weight.requires_grad_(False)
    block.mlp.register_buffer("offset", torch.zeros(3))
    return list_parameters(model, describe(config).anatomy)


def test_three_dimensions_make_no_expert(altered):
    conv = altered["model.layers.0.self_attn.conv.weight"]
    assert (conv.shape, conv.role, conv.trains) == ((4, 4, 3), "attention", False)


def test_only_persistent_buffers_are_listed(altered):
    assert {name: each.role for name, each in altered.buffers.items()} == {"model.layers.0.mlp.offset": "mlp"}
