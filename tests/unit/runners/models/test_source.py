"""Our reader against transformers' own loader."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from runners.errors import UsageError
from runners.models.checkpoint.source import Source
from runners.models.describe.job import describe

SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 11}
LLAMA = {"num_key_value_heads": 1, "intermediate_size": 12}
FAMILIES = {
    "gpt2": {},
    "mixtral": {**LLAMA, "num_local_experts": 3},
    "qwen3_moe": {**LLAMA, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 6},
}


def saved(family, folder, **options):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_box_of_any_parameter_reads_as_in_memory(family, tmp_path):
    model = saved(family, tmp_path, max_shard_size="8KB")
    source = Source(tmp_path, describe(model.config).parameters, torch.bfloat16)
    for name, parameter in model.named_parameters():
        inner = parameter[tuple(slice(1, None) for _ in parameter.shape)]
        assert torch.equal(source.read(name), parameter.bfloat16())
        assert torch.equal(source.read(name, (1,) * inner.ndim, inner.shape), inner.bfloat16())


@pytest.mark.parametrize(
    ("key", "message"),
    [("model.norm.weight", "has no model.norm.weight"), ("experts.1.w3", "does not have the shape")],
)
def test_a_missing_tensor_is_refused_where_transformers_would_invent_one(key, message, tmp_path):
    model, path = saved("mixtral", tmp_path), tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if key not in name}, path)
    with pytest.raises(UsageError, match=message):
        Source(tmp_path, describe(model.config).parameters, torch.float32)
