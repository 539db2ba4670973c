"""Turn-level PPO, and the choices of lambda."""

import numpy as np
import pytest
import torch

from ragenv_train.algorithms.advantages import adaptive_lam, turn_gae, whiten
from ragenv_train.algorithms.estimators import Experience, estimate_advantages
from ragenv_train.algorithms.losses import Tokens, policy_loss
from ragenv_train.config.algorithm import AdvantageSettings, LossSettings

# The first episode has turns of two and three tokens. The second has one turn of one token.
MASK = np.array([[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]], dtype=bool)
ENDS = np.array([[0, 1, 0, 0, 1], [1, 0, 0, 0, 0]], dtype=bool)
REWARDS = np.array([[0.1, 0.4, 0, 0, 1], [-1, 0, 0, 0, 0]])
VALUES = np.array([[0.2, 9, 0.6, 9, 9], [0.3, 0, 0, 0, 0]])
EXPERIENCE = Experience(REWARDS, VALUES, MASK, ENDS, [0, 0], [])


def test_a_turn_has_one_value_and_one_advantage():
    advantages, returns = turn_gae(REWARDS, VALUES, MASK, ENDS, 0.9, 0.5)
    # The second turn has 1 - 0.6. The first has 0.5 + 0.9 * 0.6 - 0.2, and 0.9 * 0.5 of the second's.
    assert advantages[MASK] == pytest.approx([1.02, 1.02, 0.4, 0.4, 0.4, -1.3])
    assert returns[MASK] == pytest.approx([1.22, 1.22, 1, 1, 1, -1])


@pytest.mark.parametrize("estimator", ["gae", "turn_gae", "bi_level_gae"])
def test_the_critic_has_a_lambda_of_its_own(estimator):
    def estimate(**settings):
        return estimate_advantages(EXPERIENCE, AdvantageSettings(estimator=estimator, **settings))

    advantages, returns = estimate(lam=0.3, value_lam=1)
    assert advantages == pytest.approx(estimate(lam=0.3)[0])
    assert returns == pytest.approx(estimate(lam=1)[1])
    assert returns != pytest.approx(estimate(lam=0.3)[1])


def test_lambda_follows_the_length():
    assert adaptive_lam(np.array([10, 20, 100, 2000]), 0.05) == pytest.approx([0, 0, 0.8, 0.99])
    settings = AdvantageSettings(estimator="turn_gae", turn_gamma=0.9, adaptive_lam=1)
    two_turns, _ = turn_gae(REWARDS, VALUES, MASK, ENDS, 0.9, 0.5)
    assert estimate_advantages(EXPERIENCE, settings)[0] == pytest.approx(whiten(two_turns, MASK))


def test_a_turn_is_clipped_as_a_whole():
    # No token's own ratio leaves the range. The turns' are 1.44, 1.08 and 0.72.
    logprobs = torch.tensor([1.2, 1.2, 1.2, 0.9, 0.85, 0.85]).log().requires_grad_()
    advantages, turns = torch.tensor([1.0, 1, 2, 2, -1, -1]), torch.tensor([0, 0, 1, 1, 2, 2])
    tokens = Tokens(logprobs, torch.zeros(6), advantages, turns_N=turns)
    loss = policy_loss(tokens, LossSettings(policy="turn_ppo")).loss_N
    assert loss.tolist() == pytest.approx([-1.28, -1.28, -2.16, -2.16, 0.8, 0.8])
    loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([0, 0, -2.16, -2.16, 0, 0])
