import numpy as np
import pytest
import torch

from ragenv_train.algorithms.advantages import gae, grpo, whiten
from ragenv_train.algorithms.filters import widest_groups
from ragenv_train.algorithms.losses import policy_loss, value_loss

REWARDS = np.array([[0, 0.5, 0, 0, 1]])
VALUES = np.array([[0.1, 0.2, 0.9, 0.3, 0.4]])
MASK = np.array([[1, 1, 0, 1, 1]], dtype=bool)


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_gae():
    advantages, returns = gae(REWARDS, VALUES, MASK, 1, 1)
    assert advantages[0] == close([1.4, 1.3, 0, 0.7, 0.6])
    assert returns[0] == close([1.5, 1.5, 0, 1, 1])
    assert whiten(advantages, MASK)[0] == close([0.9798, 0.7348, 0, -0.7348, -0.9798])
    assert gae(REWARDS, VALUES, MASK, 0.9, 0.8)[0][0] == close([0.7455, 0.9242, 0, 0.492, 0.6])


@pytest.mark.parametrize("junk", [50, -np.inf, np.nan])
@pytest.mark.parametrize("gap", [2, 9])
def test_observations_neither_decay_the_return_nor_leak_into_it(junk, gap):
    mask = np.array([[1, 1, *[0] * gap, 1, 0]], dtype=bool)
    values = np.where(mask, 0.0, junk)
    rewards = values.copy()
    rewards[0, -2] = 1
    assert gae(rewards, values, mask, 0.9, 1)[0][0] == close([0.81, 0.9, *[0] * gap, 1, 0])


def test_whitening():
    mask = np.array([[1, 1, 0, 1]], dtype=bool)
    assert whiten(np.array([[1.0, 2, 7, 3]]), mask)[0] == close([-1, 0, 0, 1])
    assert not whiten(np.ones((1, 4)), mask).any()
    for count in (0, 1):
        assert not whiten(np.ones((1, 4)), np.arange(4)[None] < count).any()


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1, 0, 0, 0.5], [1.3056, -0.7833, -0.7833, 0.2611]),
        ([0.7] * 8, [0] * 8),
        ([0.7] * 7 + [0.1], [0.3536] * 7 + [-2.4749]),
    ],
)
def test_grpo(scores, expected):
    rewards = np.outer(scores, [0, 0, 1])
    advantages = grpo(rewards, np.tile([True, False, True], (len(scores), 1)), [0] * len(scores))
    assert advantages == close(np.outer(expected, [1, 0, 1]))


def test_the_filter_ranks_by_spread_and_keeps_the_order():
    groups = [[0, 0, 0, 4], [0, 0, 3.8, 3.8], [1, 1, 1, 1], [0, 1, 0, 1], [9]]
    assert [widest_groups(groups, keep) for keep in (1, 3, 9)] == [[1], [0, 1, 3], [0, 1, 2, 3, 4]]


def test_policy_loss():
    ratios, advantages = torch.tensor([[1.5, 0.5, 0.5, 1.5, 5], [1, 1, -1, -1, -1]])
    terms = policy_loss(ratios.log(), torch.zeros(5), advantages, 0.2, 0.28, 3)
    assert terms.loss_N.tolist() == close([-1.28, -0.5, 0.8, 1.5, 3])
    assert (terms.clipped_N.sum(), terms.dual_clipped_N.sum()) == (2, 1)


def test_a_huge_ratio_leaves_the_gradient_finite():
    logprobs = torch.zeros(2, requires_grad=True)
    terms = policy_loss(logprobs, torch.full((2,), -500.0), torch.tensor([1.0, -1]), 0.2, 0.28, 3)
    terms.loss_N.sum().backward()
    assert logprobs.grad.tolist() == [0, 0]


def test_value_loss():
    losses = value_loss(torch.tensor([1, 0.2]), torch.zeros(2), torch.ones(2), 0.5)
    assert losses.mean().item() == close(0.2225)
