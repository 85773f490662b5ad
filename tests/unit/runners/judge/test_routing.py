import math

import pytest
import torch

from runners.judge.compare.routing import read_routing, regrets
from runners.judge.findings import failures
from runners.judge.floors.distances import Errors
from runners.observe.pieces import Kind, Piece
from runners.observe.recording import Recording
from runners.observe.sink import Sink


@pytest.fixture
def regret(make_cell, make_reference):
    def regret(chosen, logits, floor=0.1, scores=None, group_scores=None):
        """The finding for one token. It may use one group, whose floor is ten times the experts'."""
        kinds = {
            Kind.ROUTER_LOGITS: (logits, floor),
            Kind.ROUTER_SCORES: (scores, floor),
            Kind.GROUP_SCORES: (group_scores, 10 * floor),
        }
        entries = {
            ("forward", kind, "gate"): (
                torch.tensor([row], dtype=torch.float64),
                Errors(rms=0, max_abs=error),
            )
            for kind, (row, error) in kinds.items()
            if row
        }
        routing = {"gate": torch.tensor([chosen])}
        (finding,) = regrets(make_cell(groups_per_token=1), make_reference(entries), "forward", routing)
        return finding

    return regret


def test_the_best_experts_have_no_regret(regret):
    assert regret([0, 1, 1, 0], [1, 3, 2, 0]).error == 0


@pytest.mark.parametrize(("floor", "used"), [(0.1, 0.1), (0, 1e-7)])
def test_the_worst_chosen_expert_may_lie_just_below_the_best_other(regret, edge, floor, used):
    finding = regret([1, 1, 0, 0], [9, 1, 1 + 2 * used * edge.factor, 0], floor)
    assert (finding.excess > 1) == edge.is_outside


def test_a_floor_that_overflowed_stays_nan(regret):
    assert math.isnan(regret([1, 0], [1, 0], math.nan).floor)


def test_logits_are_judged_where_the_scores_only_squeeze_them(regret):
    assert regret([1, 1, 0], [9, -5, -4], scores=[1, 1e-6, 2e-6]).error == 1


def test_scores_are_judged_where_a_bias_reorders_them(regret):
    assert regret([0, 1], [9, 0], scores=[1, 1.5]).error == 0
    assert regret([1, 0], [9, 0], scores=[1, 1.5]).error == 0.5


def test_a_better_expert_in_a_worse_group_is_no_regret(regret):
    assert regret([1, 0, 0, 0], [2, 1, 9, 0], group_scores=[5, 4]).error == 0
    assert regret([0, 1, 0, 0], [2, 1, 9, 0], group_scores=[5, 4]).error == 1


def test_the_choice_of_a_group_is_judged_by_the_groups_own_floor(regret, edge):
    finding = regret([1, 0, 0, 0], [2, 1, 0, 0], group_scores=[5, 5 + 2 * edge.factor])
    assert (finding.excess > 1) == edge.is_outside
    assert "an expert or a group" in finding.what


def test_a_token_in_too_many_groups_fails_whatever_the_scores(regret):
    (finding,) = failures([regret([1, 0, 1, 0], [1, 0, 1, 0], group_scores=[1, 1])])
    assert finding.what == "token 0 goes to more than 1 groups of experts"


@pytest.fixture
def read(make_cell):
    def read(*copies):
        sink = Sink(())
        sink.pieces = [(Kind.ROUTING, Piece("gate", torch.tensor([counts]))) for counts in copies]
        cell = make_cell(routers=["gate"], num_experts=3, experts_per_token=2)
        return read_routing(cell, Recording.of(sink), num_tokens=1)

    return read


def test_choices_that_agree_are_followed_and_a_backend_may_give_none(read):
    routing, problems = read([1, 0, 1], [1, 0, 1])
    assert (routing["gate"].tolist(), problems) == ([[1, 0, 1]], [])
    assert read() == ({}, [])


@pytest.mark.parametrize(
    ("copies", "reason"),
    [
        ([[1, 0, 0]], "exactly 2 experts"),
        ([[1, 1, 1]], "exactly 2 experts"),
        ([[2, 0, 0]], "exactly 2 experts"),
        ([[1, 1, 0], [1, 0, 1]], "send one token to different experts"),
        ([[1, 1]], "its routing: no rank has 1 of its 3 elements"),
    ],
)
def test_choices_that_cannot_be_followed_fail(read, copies, reason):
    routing, problems = read(*copies)
    (problem,) = failures(problems)
    assert not routing
    assert reason in problem.what
