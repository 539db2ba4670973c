"""`ragenv.trl_factory`, with which TRL's `GRPOTrainer` trains on ragenv's environments."""

import functools
import json
import math
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from ragenv.chat.calls import FORM
from ragenv.config.resolve import play_settings
from ragenv.errors import UsageError
from ragenv.rollout.direct import DirectPlay
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split


def trl_factory(env: str, *, split: Split = "train", **options: Any) -> Callable[[], Any]:
    """An `environment_factory` for TRL. `env` is a Gymnasium id, a preset or a standard tag.

    `options` are the environment's own. Each row of TRL's dataset needs a `seed`, which chooses its task.
    """
    settings = play_settings(env)
    tag = settings.only_tag()
    own = settings.envs[tag]
    pool = EnvPool(tag, own.model_copy(update={"options": own.options | options}), split)
    new_play = functools.partial(DirectPlay, pool, settings.turn)
    cost_of_leaving = functools.cache(functools.partial(_cost_of_leaving, new_play))
    return lambda: RagenvEnvironment(new_play(), cost_of_leaving)


def _cost_of_leaving(new_play: Callable[[], DirectPlay], actions_left: int) -> float:
    """What a model is charged for leaving an episode with so many actions unused.

    Where moves or wrong answers cost something, leaving for free would beat trying. So the charge is
    what wasting those actions costs on the first task, and at least `turn.unfinished_penalty`.
    """
    with closing(new_play()) as play:
        wasted = [_waste(play, actions_left, listed) for listed in (False, True)]
        return min(play.unfinished_penalty, *wasted)


def _waste(play: DirectPlay, count: int, listed: bool) -> float:
    """The return of up to `count` actions: the first `listed` one each time, or else empty ones."""
    play.reset(seed=0)
    play.actions_left = count
    rewards = []
    # An environment or a reward function that cannot take an empty action sets no price on it.
    with suppress(Exception):
        while play.actions_left:
            rewards.append(play.step(play.actions[0] if listed and play.actions else "")[1])
    return math.fsum(rewards)


class RagenvEnvironment:
    """TRL offers the model each public method but `reset` and `get_reward` as a tool."""

    def __init__(self, play: DirectPlay, cost_of_leaving: Callable[[int], float]) -> None:
        self._play, self._cost_of_leaving = play, cost_of_leaving
        self._reward = 0.0

    def reset(self, seed: int | None = None, **row: Any) -> str:
        if seed is None:
            raise UsageError(
                "Give each row of the dataset a seed, so that the episodes of a group share their task."
            )
        observation, _ = self._play.reset(int(seed))
        self._reward = 0.0
        lines = [self._play.instructions, "Take each action by calling the tool act."]
        if tools := self._play.tools:
            lines.append(f"An action is your final answer, or else a call {FORM} of one of these:")
            lines += map(json.dumps, tools)
        return "\n".join(filter(None, [*lines, self._with_actions(observation)]))

    def act(self, action: str) -> str:
        """Take one action, and see what follows.

        Args:
            action: The action, or the final answer.
        """
        observation, reward, terminated, truncated, _ = self._play.step(str(action))
        self._reward += reward
        if terminated or truncated:
            return f"{observation}\nTake no more actions."
        return self._with_actions(observation)

    def get_reward(self) -> float:
        unused = self._play.actions_left
        total = self._reward + (self._cost_of_leaving(unused) if unused else 0.0)
        return round(total, 9)  # Equal returns must not differ by the order of their terms.

    def _with_actions(self, observation: str) -> str:
        actions = self._play.actions
        return f"{observation}\nActions: {', '.join(actions)}." if actions else observation
