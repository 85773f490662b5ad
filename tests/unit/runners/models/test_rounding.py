import pytest
import torch

from runners.models.describe.trial import WatchRounding

ACTIVATIONS, WEIGHT = (3, 7, 16), (16, 16)


@pytest.mark.parametrize(
    ("operation", "shape", "is_noticed"),
    [
        (torch.round, ACTIVATIONS, True),
        (lambda values: values.detach().round(), ACTIVATIONS, True),
        (lambda values: values.to(torch.float8_e4m3fn).float(), ACTIVATIONS, True),
        (torch.round, WEIGHT, False),
        (lambda values: values.bfloat16() > 0, ACTIVATIONS, False),
    ],
)
def test_only_the_quantising_of_activations_is_noticed(operation, shape, is_noticed):
    with WatchRounding(num_tokens=21) as watch:
        operation(torch.ones(shape))
    assert watch.has_rounded == is_noticed
