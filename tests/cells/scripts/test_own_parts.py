"""The guard against a large model of a command's own, and the stand-in for FlexAttention."""

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

from runners.backends.script.models.own_size import refuse_large_models
from runners.backends.script.wrapping import RaisedInHook
from runners.models.own.flex import causal_block_mask, dense_mask, flex_attention


class Tower(nn.Module):
    def __init__(self, num_layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4096, 4096, device="meta") for _ in range(num_layers))


def test_a_model_is_refused_by_name_once_it_grows_too_large():
    with refuse_large_models():
        Tower(11)
        Tower(11)  # the first is gone by now
        with pytest.raises(RaisedInHook) as raised:
            Tower(12)
    assert "its own model, Tower, with over 200,000,000 parameters" in str(raised.value.error)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "score_mod", [None, lambda score, _row, head, query, key: score + head * (key - query)]
)
def test_the_stand_in_gives_flex_attentions_output(score_mod):
    documents = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 2]])

    def sees(row, _head, query, key):
        return (query >= key) & (documents[row, query] == documents[row, key])

    mask = flex.create_block_mask(sees, 2, None, 6, 6, device="cpu")
    query, key, value = (torch.randn(2, num_heads, 6, 8) for num_heads in (4, 2, 2))
    given = query, key, value, score_mod, mask, 0.5, True
    torch.testing.assert_close(flex_attention(*given), flex.flex_attention(*given))


def test_the_truths_block_mask_is_causal():
    assert dense_mask(causal_block_mask(5, torch.device("cpu")))[0, 0].equal(torch.ones(5, 5).tril().bool())
