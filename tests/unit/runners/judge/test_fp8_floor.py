"""The floor of fp8 rounds the blocks' linear layers, whatever their class, and nothing else."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runners.judge.floors.fp8_products import round_products, with_headroom
from runners.models.describe.job import describe
from runners.models.hf.adapters import add_adapter

SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 48}


@pytest.mark.parametrize(
    ("family", "name", "has_adapter"),
    [
        ("llama", "model.layers.0.self_attn.q_proj", False),
        ("llama", "model.layers.0.self_attn.q_proj", True),
        ("gpt2", "transformer.h.0.mlp.c_fc", False),
    ],
)
def test_a_layer_has_the_error_of_fp8_forward_and_backward(family, name, has_adapter):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES))
    parameters, inputs = describe(model.config).parameters, torch.randn(2, 40, 32, requires_grad=True)
    if has_adapter:
        add_adapter(model, {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"]})

    def run():
        output = model.get_submodule(name)(inputs)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return output, *torch.autograd.grad(output, inputs, direction), model.lm_head(inputs)

    exact = run()
    round_products(model, parameters)
    rounded = run()
    forward, backward, head = (
        (one - true).norm() / true.norm() for one, true in zip(rounded, exact, strict=True)
    )
    assert 0.03 < forward < 0.045 < backward < 0.07
    assert head == 0
    with with_headroom(1.3):
        assert (run()[0] - rounded[0]).norm() > forward * exact[0].norm()
