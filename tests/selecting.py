"""Scripted episodes, and what the learner's selection and estimation make of them."""

import numpy as np

from ragenv.rollout import ContextManager
from ragenv_train.learner import select as selecting
from ragenv_train.learner.estimate import EstimateSettings, estimate
from ragenv_train.learner.score import TokenScores
from tests.models import run_settings
from tests.scripted import BARE, run, scripted_env

END = "<|im_end|>"


def select(tokenizer, episodes, *overrides, teacher=None, reference=None):
    """The selection, and its advantages and returns [N] when every value is 0.5."""
    overrides = [f"train.groups={episodes[-1].group + 1}", "filter.ratio=1", *overrides]
    settings = run_settings(*overrides)
    context = ContextManager(tokenizer, settings.context, settings.reward)
    selection = selecting.select(episodes, context, 1, settings.part(selecting.SelectSettings))
    size = len(selection.batch)
    scores = TokenScores(np.zeros(size), np.full(size, 0.5), reference, teacher)
    estimates = estimate(
        selection, scores, settings.kl.reward_coef, 1, settings.part(EstimateSettings)
    )
    return selection, estimates.advantages_N, estimates.returns_N


def scored(tokenizer, scores):
    """One-turn episodes of two tokens, in groups of two."""

    def on_step(env, action):
        env.rewards = [scores[int(action)]]

    replies = [f"{n}{END}" for n in range(len(scores))]
    env = scripted_env(on_step=on_step)
    return run(tokenizer, replies, env, context=BARE, groups=len(scores) // 2, group_size=2)[0]
