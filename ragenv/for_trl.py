"""`ragenv.trl_factory`, with which TRL's `GRPOTrainer` trains on ragenv's environments."""

import json
from collections.abc import Callable
from typing import Any

from ragenv.config.presets import play_settings
from ragenv.errors import UsageError
from ragenv.rollout.direct import DirectPlay
from ragenv.rollout.pool import EnvPool
from ragenv.splits import Split
from ragenv.tools.calls import FORM


def trl_factory(env: str, *, split: Split = "train", **options: Any) -> Callable[[], Any]:
    """An `environment_factory` for TRL. `env` is a Gymnasium id, a preset or a standard tag.

    `options` are the environment's own. Each row of TRL's dataset needs a `seed`, which chooses its task.
    """
    settings = play_settings(env)
    tag = settings.only_tag()
    own = settings.envs[tag]
    pool = EnvPool(tag, own.model_copy(update={"options": own.options | options}), split)
    return lambda: RagenvEnvironment(DirectPlay(pool, settings.turn))


class RagenvEnvironment:
    """TRL offers the model each public method but `reset` and `get_reward` as a tool."""

    def __init__(self, play: DirectPlay) -> None:
        self._play = play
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
        return self._reward + self._play.closing_penalty

    def _with_actions(self, observation: str) -> str:
        actions = self._play.actions
        return f"{observation}\nActions: {', '.join(actions)}." if actions else observation
