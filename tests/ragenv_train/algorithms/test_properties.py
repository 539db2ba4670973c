"""What holds for any batch."""

from dataclasses import replace

import numpy as np
import pytest

from ragenv_train.algorithms.advantages import gae
from ragenv_train.algorithms.estimators import ESTIMATORS, Experience, estimate_advantages
from ragenv_train.config.algorithm import AdvantageSettings


def experience(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 9, size=7)
    mask = np.arange(8) < lengths[:, None]
    ends = mask & (rng.random(mask.shape) < 0.3)
    ends[range(7), lengths - 1] = True
    groups = rng.integers(3, size=7).tolist()
    states = [(groups[episode], int(rng.integers(2))) for episode in np.nonzero(ends)[0]]
    return Experience(
        rng.normal(size=mask.shape) * ends, rng.normal(size=mask.shape), mask, ends, groups, states
    )


@pytest.mark.parametrize("seed", range(10))
def test_gae_is_the_discounted_sum_of_its_errors(seed):
    batch, (gamma, lam) = experience(seed), np.random.default_rng(seed).random(2)
    advantages, _ = gae(batch.rewards_ET, batch.values_ET, batch.mask_ET, gamma, lam)
    for found, rewards, values, mask in zip(
        advantages, batch.rewards_ET, batch.values_ET, batch.mask_ET, strict=True
    ):
        errors = rewards[mask] + gamma * np.append(values[mask][1:], 0) - values[mask]
        sums = [
            sum(e * (gamma * lam) ** n for n, e in enumerate(errors[t:]))
            for t in range(len(errors))
        ]
        assert found[mask] == pytest.approx(sums)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", [name for name in ESTIMATORS.built_in if name != "none"])
def test_neither_padding_nor_the_order_of_episodes_matters(name, seed):
    batch, settings = experience(seed), AdvantageSettings(estimator=name, gamma=0.9, lam=0.8)
    advantages, _ = estimate_advantages(batch, settings)
    assert advantages.any() and not advantages[~batch.mask_ET].any()

    junk = {
        key: np.where(batch.mask_ET, getattr(batch, key), np.nan)
        for key in ("rewards_ET", "values_ET")
    }
    assert estimate_advantages(replace(batch, **junk), settings)[0] == pytest.approx(advantages)

    owners = np.nonzero(batch.turn_ends_ET)[0]
    states = [batch.states[turn] for turn in np.argsort(-owners, kind="stable")]
    fields = (batch.rewards_ET, batch.values_ET, batch.mask_ET, batch.turn_ends_ET, batch.groups_E)
    backwards = Experience(*(field[::-1] for field in fields), states)
    assert estimate_advantages(backwards, settings)[0][::-1] == pytest.approx(advantages)
