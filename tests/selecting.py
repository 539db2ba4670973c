"""Scripted episodes, and what the learner's selection and estimation make of them."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np

from ragenv.rollout import ContextManager
from ragenv_train import loop
from ragenv_train.algorithms.kl import KlController
from ragenv_train.learner.imitation import Imitation
from ragenv_train.learner.score import TokenScores, score
from ragenv_train.play.rewards import SeatBaselines
from tests.models import run_settings
from tests.scripted import BARE, run, scripted_env

END = "<|im_end|>"


def select(tokenizer, episodes, *overrides, teacher=None, reference=None, baselines=None):
    """The selection, and its advantages and returns [N] when every value is 0.5."""
    overrides = [f"train.groups={episodes[-1].group + 1}", "filter.ratio=1", *overrides]
    settings = run_settings(*overrides)

    def on_learner(function, batch, *_):
        if function is score:
            return TokenScores(np.zeros(len(batch)), np.full(len(batch), 0.5), reference, teacher)
        return {}

    trainer = SimpleNamespace(
        settings=settings,
        envs=SimpleNamespace(context=ContextManager(tokenizer, settings.context)),
        workers=Mock(run=on_learner),
        seat_baselines=baselines or SeatBaselines([], 1),
        kl=KlController(settings.kl),
        imitation=Imitation(settings.imitation, 0),
    )
    with patch.object(loop, "with_advantages") as shown:
        loop.learn(trainer, 1, episodes)
    selection, estimates = shown.call_args.args
    return selection, estimates.advantages_N, estimates.returns_N


def scored(tokenizer, scores):
    """One-turn episodes of two tokens, in groups of two."""

    def on_step(env, action):
        env.rewards = [scores[int(action)]]

    replies = [f"{n}{END}" for n in range(len(scores))]
    env = scripted_env(on_step=on_step)
    return run(tokenizer, replies, env, context=BARE, groups=len(scores) // 2, group_size=2)[0]
