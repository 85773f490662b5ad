"""The replay of an optimizer, compared with torch's own."""

import math

import pytest
import torch

from runners.jobs import footprint
from runners.judge.reference.optimizer import Prediction, Replay, clip_factor, total_norm, update_floor
from runners.recipe import NO_CLIP, Muon, Recipe

RECIPE = Recipe(lr=0.01, eps=1e-3, betas=(0.8, 0.9), weight_decay=0.1, clip_fraction=0.5)
ADAM = {"eps": 1e-3, "betas": (0.8, 0.9)}
MUON = Muon(coefficients=(3.4445, -4.775, 2.0315), num_iterations=5, matches_adamw=False)
ROUNDING = 2**-25


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def steps(replay, recipe, optimizer_class, options, shape=(6, 4)):
    """For three clipped steps at a falling rate, the prediction and the update that torch makes."""
    weight, *gradients = (tensor.clone() for tensor in random(4, *shape))
    optimizer = optimizer_class([weight], weight_decay=0.1, **options)
    for rate, factor, gradient in zip((0.03, 0.02, 0.01), (0.5, 1.0, 0.25), gradients, strict=True):
        before = weight.clone()
        optimizer.param_groups[0]["lr"] = rate
        weight.grad = factor * gradient
        optimizer.step()
        yield replay.predict("w", before, gradient, factor, recipe.but(lr=rate)), weight - before


@pytest.mark.parametrize("elements_at_once", [1 << 18, 8])
@pytest.mark.parametrize(
    ("changes", "optimizer_class", "options"),
    [
        ({}, torch.optim.AdamW, ADAM),
        ({"optimizer": "adam"}, torch.optim.Adam, ADAM),
        ({"optimizer": "sgd"}, torch.optim.SGD, {}),
        ({"optimizer": "sgd", "momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9}),
        (
            {"optimizer": "sgd", "momentum": 0.9, "nesterov": True},
            torch.optim.SGD,
            {"momentum": 0.9, "nesterov": True},
        ),
    ],
)
def test_the_replay_is_torchs_optimizer(
    make_cell, monkeypatch, elements_at_once, changes, optimizer_class, options
):
    monkeypatch.setattr(footprint, "FOOTPRINT", footprint.Footprint(elements_at_once=elements_at_once))
    for prediction, update in steps(Replay(make_cell()), RECIPE.but(**changes), optimizer_class, options):
        assert prediction.update.dist(update) < 1e-12 * update.norm()
        assert 1e-5 < prediction.rounded.dist(update) / update.norm() < 1e-2


@pytest.mark.parametrize("shape", [(32, 8), (8, 32)])
@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("adjustment", ["original", "match_rms_adamw"])
def test_torchs_muon_lies_within_the_floor_that_its_bf16_iterations_give(
    make_cell, shape, nesterov, adjustment
):
    muon = MUON.but(matches_adamw=adjustment != "original")
    recipe = RECIPE.but(optimizer="muon", muon=muon, momentum=0.9, nesterov=nesterov, eps=1e-7)
    options = {"momentum": 0.9, "nesterov": nesterov, "adjust_lr_fn": adjustment}
    for prediction, update in steps(Replay(make_cell("fp32")), recipe, torch.optim.Muon, options, shape):
        floor = prediction.rounded.dist(prediction.update)
        assert update.dist(prediction.update) < 2 * floor < 0.1 * update.norm()


def test_muon_only_decays_a_weight_whose_gradient_is_zero(make_cell):
    weight, recipe = random(4, 4), RECIPE.but(optimizer="muon", muon=MUON)
    update = Replay(make_cell()).predict("w", weight, 0 * weight, 1.0, recipe).update
    assert update.dist(-0.001 * weight) < 1e-15


@pytest.mark.parametrize(
    ("name", "shape", "changes", "decay"),
    [
        ("weight", (2, 2), {}, 0.001),
        ("weight", (2, 2), {"decay_factor": 3}, 0.003),
        ("norm", (2,), {}, 0),
        ("norm", (2,), {"decays_vectors": True}, 0.001),
        ("experts.bias", (2, 2), {}, 0.001),
        ("experts.bias", (2, 2), {"decays_stacked_biases": False}, 0),
    ],
)
def test_which_parameters_decay(make_cell, name, shape, changes, decay):
    weight = torch.ones(shape)
    update = Replay(make_cell()).predict(name, weight, 0 * weight, 1.0, RECIPE.but(**changes)).update
    assert update.mean().item() == pytest.approx(-decay)


def test_a_copy_goes_on_from_the_same_state_and_shares_none(make_cell):
    weight, first, second = random(3, 2, 2)
    replay = Replay(make_cell())
    replay.predict("w", weight, first, 1.0, RECIPE)
    updates = [
        optimizer.predict("w", weight, second, 1.0, RECIPE).update
        for optimizer in (replay.copy(), replay, Replay(make_cell()))
    ]
    assert updates[0].equal(updates[1])
    assert not updates[0].allclose(updates[2])


@pytest.mark.parametrize(
    ("gradient", "rounded"),
    [
        (2**-30, 2**-30),  # below fp16's range but for the loss scale
        (1 + 2**-12, 1),
        (63 + 2**-8, 63),
        (64 + 2**-8, 64 + 2**-8),  # beyond fp16's range with the loss scale
    ],
)
def test_an_fp16_gradient_is_rounded_at_the_loss_scale_if_it_fits(make_cell, gradient, rounded):
    recipe = RECIPE.but(optimizer="sgd", lr=1.0)
    prediction = Replay(make_cell("fp16")).predict("w", torch.zeros(1), torch.tensor([gradient]), 1.0, recipe)
    assert (prediction.update.item(), prediction.rounded.item()) == (-gradient, -rounded)


@pytest.mark.parametrize(
    ("changes", "weight", "error", "least", "floor"),
    [
        ({}, 1, 0.5, 0.1, 0.5),
        ({}, 1, 0.01, 0.1, 0.1),
        ({}, 1000, 0, 0, 1000 * ROUNDING),  # the master's own rounding
        ({}, 1, 0, 0, 10 * ROUNDING),  # that of 1 - beta
        ({"optimizer": "sgd"}, 1, 0, 0, ROUNDING),
        ({}, 1, math.nan, 0.1, math.nan),
    ],
)
def test_an_updates_floor_is_the_largest_of_its_causes(changes, weight, error, least, floor):
    update = torch.ones(4).double()
    found = update_floor(RECIPE.but(**changes), weight * update, Prediction(update, update + error), least)
    assert found == pytest.approx(floor, nan_ok=True)


def test_where_no_update_is_due_the_weight_may_move_by_fp32s_rounding_alone():
    zeros = torch.zeros(4).double()
    assert update_floor(RECIPE, zeros + 1, Prediction(zeros, zeros), least=0.1) == ROUNDING


@pytest.mark.parametrize("size", [0, 1e-6, 0.99, 1.01, 100])
def test_the_clip_is_torchs(size):
    gradients = {"one": torch.tensor([0.6 * size]).double(), "other": torch.tensor([0.8 * size]).double()}
    factor = clip_factor(1.0, total_norm(gradients))
    weights = [torch.zeros(1).double() for _ in gradients]
    for weight, gradient in zip(weights, gradients.values(), strict=True):
        weight.grad = gradient.clone()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    assert weights[0].grad.item() == pytest.approx(factor * gradients["one"].item(), rel=1e-12, abs=0)


def test_with_no_clip_an_infinite_norm_does_not_cancel_the_update():
    assert (clip_factor(NO_CLIP, math.inf), clip_factor(1.0, math.inf)) == (1, 0)


def test_a_last_step_leaves_the_moments_that_a_copy_shares(make_cell):
    weight, first, second, third = torch.randn(4, 8, 8, generator=torch.Generator().manual_seed(0))
    kept, shared = Replay(make_cell()), Replay(make_cell())
    for replay in (kept, shared):
        replay.predict("w", weight, first, 1.0, RECIPE)
    shared.stop_keeping_state()
    other = shared.copy()
    shared.predict("w", weight, second, 1.0, RECIPE)
    due = kept.predict("w", weight, third, 1.0, RECIPE).update
    assert other.predict("w", weight, third, 1.0, RECIPE).update.equal(due)
