import numpy as np
import pytest
import torch

from ragenv import UsageError
from ragenv_train.algorithms.advantages import bi_level_gae, gae, grpo, rewards_to_go, rloo, whiten
from ragenv_train.algorithms.aspo import aspo
from ragenv_train.algorithms.estimators import Experience, estimate_advantages
from ragenv_train.algorithms.filters import Groups, kept_groups
from ragenv_train.algorithms.kl import KlController, kl_estimate
from ragenv_train.algorithms.losses import Tokens, policy_loss, token_weights, value_loss
from ragenv_train.config.algorithm import (
    AdvantageSettings,
    FilterSettings,
    KlSettings,
    LossSettings,
)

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


def test_bi_level_gae():
    ends = np.array([[0, 1, 0, 0, 1]], dtype=bool)
    advantages, returns = bi_level_gae(REWARDS, VALUES, MASK, ends, 1, 0.8, 0.95)
    assert advantages[0] == close([1.0088, 1.136, 0, 0.58, 0.6])
    assert returns[0] == close([1.1088, 1.336, 0, 0.88, 1])
    assert whiten(advantages, MASK)[0] == close([0.6266, 1.0754, 0, -0.8863, -0.8157])
    assert bi_level_gae(REWARDS, VALUES, MASK, ends, 1, 1, 0.95)[1][0] == close(
        [1.45, 1.45, 0, 1, 1]
    )
    for rewards, first in (([0, 0, 0, 0, 1], 0.95), ([0, 0.5, 0, 0, 0], 0.5)):
        assert bi_level_gae(np.array([rewards]), VALUES, MASK, ends, 1, 1, 0.95)[1][0, 0] == close(
            first
        )


def test_group_baselines():
    rewards, mask = np.array([[1], [0], [0], [0.5]]), np.ones((4, 1), dtype=bool)
    assert grpo(rewards, mask, [0] * 4, scale=False)[:, 0] == close([0.625, -0.375, -0.375, 0.125])
    assert rloo(rewards, mask, [0] * 4)[:, 0] == close([0.8333, -0.5, -0.5, 0.1667])
    assert rloo(np.array([[0], [9], [2]]), mask[:3], "aba")[:, 0] == close([-2, 0, 2])
    assert not rloo(np.full((4, 1), 0.7), mask, [0] * 4).any()
    mask = np.arange(6) < np.array([[2], [6]])
    assert grpo(np.eye(2, 6) * [[2], [0]], mask, [0, 0], False, True)[:, 0] == close([2, -0.6667])


def test_reinforce_plus_plus_carries_its_return_over_observations():
    assert rewards_to_go(REWARDS, MASK, 1)[0] == close([1.5, 1.5, 0, 1, 1])


def experience():
    """Two episodes of one group and two turns, which meet in the state "b"; and one of another."""
    rewards = np.array([[0, 0, 1.0], [0, 0, 0], [0, 0, 5]])
    ends = np.array([[0, 1, 1]] * 3, dtype=bool)
    states = [(group, state) for group, path in ((0, "ab"), (0, "bc"), (1, "ab")) for state in path]
    return Experience(
        rewards, np.zeros((3, 3)), np.ones((3, 3), dtype=bool), ends, [0, 0, 1], states
    )


def keep(scores, rank, ratio, played):
    groups = Groups([np.array(group, dtype=float) for group in scores], played)
    return kept_groups(groups, FilterSettings(rank=rank, ratio=ratio))


def adapted(coef, kl, target, episodes, horizon):
    controller = KlController(KlSettings(reward_coef=coef, target=target, horizon=horizon))
    controller.adapt(kl, episodes)
    return controller.coef


def test_gigpo_adds_a_comparison_among_turns_from_one_state():
    settings = AdvantageSettings(estimator="gigpo", divide_by_std=False, step_weight=2)
    advantages, _ = estimate_advantages(experience(), settings)
    assert advantages == close(np.array([[0.5, 0.5, 1.5], [-1.5, -1.5, -0.5], [0, 0, 0]]))


def test_an_estimator_of_ones_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def good(e, settings): return e.rewards_ET * settings.gamma\ndef bad(e, settings): return [1]"
    )
    settings = AdvantageSettings(estimator=f"{tmp_path}/mine.py:good", gamma=0.5)
    assert estimate_advantages(experience(), settings)[0][:, 2].tolist() == [0.5, 0, 2.5]
    with pytest.raises(UsageError, match=r"shape \(3, 3\)"):
        estimate_advantages(experience(), AdvantageSettings(estimator=f"{tmp_path}/mine.py:bad"))


@pytest.mark.parametrize(
    ("advantages", "calls", "expected"),
    [
        ([0.5, 0.5, 0.5, -1.5], [10, 25, 55, None], [0.85, 0.625, 0.15, -1.5]),
        ([0.5, 0.5, 0.5, -1.5], [10, None, None, None], [0.5, 0.5, 0.5, -1.5]),
        ([0, 0, 0, 0], [10, 25, 55, 5], [0, 0, 0, 0]),
    ],
)
def test_aspo(advantages, calls, expected):
    mask = np.arange(100) < np.array([[100], [80], [60], [50]])
    shifted = aspo(mask * np.array(advantages)[:, None], mask, [0] * 4, calls, -2, 0.7)
    assert shifted == close(mask * np.array(expected)[:, None])


@pytest.mark.parametrize(
    ("rank", "ratio", "kept"),
    [("std", 0.25, [1]), ("std", 0.75, [0, 1, 3]), ("std_rev", 0.25, [2]), ("max_mean", 0.25, [0]),
     ("variance_share", 0.9, [0, 1]), ("variance_share", 1, [0, 1, 3])],
)  # fmt: skip
def test_filters(rank, ratio, kept):
    groups = [[0, 0, 0, 4], [0, 0, 3.8, 3.8], [1, 1, 1, 1], [0, 1, 0, 1]]
    assert keep(groups, rank, ratio, 4) == kept
    assert keep([[1, 1]], "variance_share", ratio, 1) == []


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("k1", [0.5, -1]), ("abs", [0.5, 1]), ("k2", [0.125, 0.5]), ("k3", [0.1065, 0.7183])],
)
def test_kl_estimators(kind, expected):
    assert kl_estimate(torch.tensor([0.5, -1]), torch.zeros(2), kind).tolist() == close(expected)


def test_adaptive_kl_control():
    assert [adapted(0.01, kl, 0.1, 256, 10_000) for kl in (0.2, 0.09)] == pytest.approx(
        [0.0100512, 0.0099744]
    )


@pytest.mark.parametrize(
    ("mode", "loss"),
    [
        ("token-mean", 2.5),
        ("seq-mean-token-sum", 5),
        ("seq-mean-token-mean", 3),
        ("seq-mean-token-sum-norm", 3.3333),
    ],
)
def test_loss_aggregation(mode, loss):
    assert token_weights(np.array([4, 4, 4, 7]), mode, 3) @ [1, 2, 3, 4] == close(loss)


def test_policy_loss():
    ratios, advantages = torch.tensor([[1.5, 0.5, 0.5, 1.5, 5], [1, 1, -1, -1, -1]])
    terms = policy_loss(Tokens(ratios.log(), torch.zeros(5), advantages), LossSettings())
    assert terms.loss_N.tolist() == close([-1.28, -0.5, 0.8, 1.5, 3])
    assert (terms.metrics["policy/clipped"].sum(), terms.metrics["policy/dual_clipped"].sum()) == (
        2,
        1,
    )


def test_a_huge_ratio_leaves_the_gradient_finite():
    logprobs = torch.zeros(2, requires_grad=True)
    terms = policy_loss(
        Tokens(logprobs, torch.full((2,), -500.0), torch.tensor([1.0, -1])), LossSettings()
    )
    terms.loss_N.sum().backward()
    assert logprobs.grad.tolist() == [0, 0]


def test_value_loss():
    losses = value_loss(torch.tensor([1, 0.2]), torch.zeros(2), torch.ones(2), 0.5)
    assert losses.mean().item() == close(0.2225)


def test_equal_bf16_scores_are_no_signal():
    scores = torch.full((8,), 0.7, dtype=torch.bfloat16).tolist()
    assert not grpo(np.array(scores)[:, None], np.ones((8, 1), bool), [0] * 8).any()
    assert keep([scores], "variance_share", 1, 1) == []


def test_an_adaptive_kl_weight_stays_positive_under_a_short_horizon():
    controller = KlController(KlSettings(reward_coef=1, target=1, horizon=10))
    controller.adapt(kl=0, episodes=512)
    assert controller.coef == close(0.8)
