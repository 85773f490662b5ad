import pytest
import torch
import torch.nn.functional as F

from runners.backends.script.passes.loss_terms import has_z_loss_alone, loss_terms, smoothed_targets
from runners.models.batch import IGNORED

LABELS = torch.tensor([[IGNORED, 3, 5, 9]])
NEXT_IDS = torch.tensor([[7, 3, 5, IGNORED]])  # the last label lies beyond the row


def gradient_of(extra, smoothing=0.1, sureness=0.0):
    logits = torch.randn(1, 4, 50, generator=torch.Generator().manual_seed(0))
    logits[0, -1, 9] += sureness
    loss = F.cross_entropy(logits.requires_grad_().mT, LABELS, label_smoothing=smoothing) + extra(logits)
    return logits.detach(), *torch.autograd.grad(loss, logits)


def z_loss(logits):
    return 1e-3 * logits.logsumexp(-1).square().mean()


def test_smoothing_and_a_z_loss_lie_in_the_span_and_a_penalty_on_the_logits_does_not():
    assert loss_terms(*gradient_of(z_loss), LABELS).misfit < 1e-6
    assert loss_terms(*gradient_of(lambda logits: 1e-2 * logits.square().mean()), LABELS).misfit > 1e-4


@pytest.mark.parametrize("sureness", [0.0, 20.0])
def test_only_a_position_with_no_label_has_a_z_loss_alone(sureness):
    found = has_z_loss_alone(*gradient_of(z_loss, 0.0, sureness))
    assert found.tolist() == [[True, False, False, False]]


@pytest.mark.parametrize("sureness", [0.0, 10.0])
def test_a_smoothed_label_is_found_even_beyond_the_row(sureness):
    assert smoothed_targets(*gradient_of(lambda _: 0, 0.1, sureness), NEXT_IDS).equal(LABELS)
