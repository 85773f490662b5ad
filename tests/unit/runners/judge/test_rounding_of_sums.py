import torch

from runners.judge.reference.losses.microbatch_loss import rounding_of_sums
from runners.models.batch import Batch, Document, Row


def test_it_is_as_large_as_the_error_of_real_sums_in_fp32():
    torch.manual_seed(0)
    batch = Batch(rows=[Row(documents=[Document.labelled_from(range(61), 20)])] * 200)
    losses = (11 + torch.randn(batch.num_tokens)) * batch.labelled
    by_document = losses.view(200, -1)
    real = (by_document.sum(1) - by_document.double().sum(1)).square().mean().sqrt()
    expected = rounding_of_sums(batch, losses.double()).view(200, -1).norm(dim=1).mean()
    assert real < expected < 5 * real
