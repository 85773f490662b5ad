"""The stand-in for flash attention, under transformers' own code, compared with attention that a CPU has."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers import modeling_flash_attention_utils as flash

from runners.backends.script.hosting.flash_attention import stand_in_for_flash_attention

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 3,
    "initializer_range": 0.3,
}
IDS = torch.arange(1, 21).view(2, 10)


@pytest.fixture
def host() -> Iterator[Mock]:
    check, before = PreTrainedModel._check_and_adjust_attn_implementation, dict(vars(flash))
    host = Mock()
    stand_in_for_flash_attention(host)
    yield host
    PreTrainedModel._check_and_adjust_attn_implementation = check  # type: ignore[method-assign]
    vars(flash).update(before)


def build(attention: str, family: str = "mistral", **fields: Any) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **fields, use_cache=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def logits_and_gradients(model: Any, kept: Any = ..., **batch: torch.Tensor) -> list[torch.Tensor]:
    logits = model(**batch).logits[kept]
    return [logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))]


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS},
        {"input_ids": IDS, "attention_mask": (IDS < 17).long()},
        {"input_ids": IDS[:1], "position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 0, 1]])},
    ],
    ids=["full", "padded", "packed"],
)
def test_it_agrees_with_sdpa(host: Mock, batch: dict[str, torch.Tensor]) -> None:
    kept = batch["input_ids"] < 17
    expected = logits_and_gradients(build("sdpa"), kept, **batch)
    host.stand_in.assert_not_called()
    torch.testing.assert_close(logits_and_gradients(build("flash_attention_2"), kept, **batch), expected)
    host.stand_in.assert_called()


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize(
    ("attention", "family", "fields"),
    [
        ("flash_attention_3", "gemma2", {"attn_logit_softcapping": 0.1}),
        ("kernels-community/vllm-flash-attn3", "gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_soft_caps_and_sinks_agree_with_eager(attention: str, family: str, fields: dict[str, Any]) -> None:
    models = build(attention, family, **fields), build("eager", family, **fields)
    torch.testing.assert_close(*(logits_and_gradients(model, input_ids=IDS) for model in models))
