import numpy as np
import pytest

from ragenv.config.loader import parse_overrides
from ragenv_train.config.resolve import resolve
from ragenv_train.trainer import Trainer
from tests.scripted import BARE, run, scripted_env


def learn(tokenizer, monkeypatch, scores, *overrides):
    """The advantages [N] for one-turn episodes of two tokens, in groups of two, and the metrics."""

    def on_step(env, action):
        env.rewards = [scores[int(action)]]

    replies = [f"{n}<|im_end|>" for n in range(len(scores))]
    groups = len(scores) // 2
    env = scripted_env(on_step=on_step)
    episodes, *_ = run(tokenizer, replies, env, context=BARE, groups=groups, group_size=2)
    given = ["env=sokoban", "model.name=tiny", "val.groups=1", f"train.groups={groups}", *overrides]
    seen = []
    with Trainer(resolve(None, parse_overrides(given), lambda: False)) as trainer:

        def update(batch, estimate, *_):
            seen.append((batch.rewards_N, estimate(batch, np.full(len(batch), 0.5))))
            return {}

        monkeypatch.setattr(trainer.learner, "update", update)
        metrics = trainer.learn(1, episodes)
    return *seen[0], metrics


def test_the_filter_ranks_raw_scores_and_normalisation_comes_before_it(tokenizer, monkeypatch):
    overrides = ["filter.ratio=0.34", "reward.normalization=mean", "reward.grouping=batch"]
    rewards, _, metrics = learn(tokenizer, monkeypatch, [0, 0.1, 0, 10, 0.95, 0.95], *overrides)
    assert rewards == pytest.approx([0, -2, 0, 8])
    assert metrics["filter/kept_spread"] == pytest.approx(7.0711, abs=1e-4)
    assert metrics["filter/no_signal"] == pytest.approx(1 / 3)


def test_gae_gets_its_settings_and_returns_are_not_whitened(tokenizer, monkeypatch):
    overrides = ["filter.ratio=1", "reward.normalization=identity"]
    overrides += ["advantage.gamma=0.5", "advantage.lam=0.4"]
    _, (advantages, returns), _ = learn(tokenizer, monkeypatch, [1, 0], *overrides)
    assert returns == pytest.approx([0.35, 1, 0.15, 0])
    assert (advantages.mean(), advantages.std(ddof=1)) == pytest.approx((0, 1))
