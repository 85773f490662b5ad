"""The log-probabilities at each stage of a sampler, against transformers' own warpers."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from runners.generation import Sampling
from runners.judge.generation.forms import Forms, Noise

SETTINGS = [Sampling(top_p=0.9), Sampling(top_k=20), Sampling(temperature=1.3, top_p=0.8, top_k=40)]


def sample(sampling, logits):
    scores = logits / sampling.temperature
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = TopPLogitsWarper(sampling.top_p)(None, scores).log_softmax(-1)
    tokens = scores.exp().multinomial(1)
    return tokens[:, 0], scores.gather(-1, tokens)[:, 0]


def forms_of(sampling, logits, tokens, reported, noise):
    forms = Forms(sampling, tokens, reported, noise)
    forms.logits(logits, torch.arange(len(tokens)))
    return forms


@pytest.mark.parametrize("sampling", SETTINGS)
@pytest.mark.parametrize("spread", [1, 5])
@pytest.mark.parametrize("error", [0, 0.01])
def test_a_correct_sampler_is_followed_though_noise_moves_its_cut(sampling, spread, error):
    torch.manual_seed(0)
    logits = spread * torch.randn(2000, 300, dtype=torch.float64)
    tokens, reported = sample(sampling, logits + error * torch.randn_like(logits))
    forms = forms_of(sampling, logits, tokens, reported, Noise(3 * error, 15 * error))
    assert (forms.values["processed"] - reported).abs().max() <= 1e-12 + 15 * error
    assert not forms.is_cut_off.any()
    assert (forms.values["tempered"] - reported).mean() < -1e-6


def test_a_wrong_top_p_is_not_explained_away():
    torch.manual_seed(0)
    logits = torch.randn(2000, 300, dtype=torch.float64)
    tokens, reported = sample(Sampling(top_p=0.95), logits)
    forms = forms_of(Sampling(top_p=0.8), logits, tokens, reported, Noise(0.03, 0.15))
    assert (forms.values["processed"] - reported).mean() > 0.1
    assert forms.is_cut_off.any()
